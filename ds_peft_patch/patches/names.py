"""Every patch, with the libraries and the other patches that it needs besides torch and DeepSpeed."""

from ds_peft_patch.patching import ledger

SINGLE_RANK = ledger.declare("single_rank")
GATHER_CONTEXT = ledger.declare("gather_context")
GATHER_WAIT = ledger.declare("gather_wait")
LINEAR_BIAS = ledger.declare("linear_bias")
WRAPPER_HOOKS = ledger.declare("wrapper_hooks")
TENSOR_VALUES = ledger.declare("tensor_values")
INIT_DTYPE = ledger.declare("init_dtype")
SERVE_PEERS = ledger.declare("serve_peers", reads_alone=True)
ENGINE_TRACKING = ledger.declare("engine_tracking")
ENGINELESS_FORWARD = ledger.declare("engineless_forward", needs=(ENGINE_TRACKING,))
LOCKSTEP = ledger.declare("lockstep", needs=(ENGINE_TRACKING, SERVE_PEERS))
BLOCK_FETCH = ledger.declare("block_fetch", needs=(ENGINE_TRACKING, SERVE_PEERS))
REQUIRES_GRAD = ledger.declare("requires_grad")
LIST_ARGUMENTS = ledger.declare("list_arguments")

EMBEDDING_FORWARD = ledger.declare("embedding_forward")
EMBEDDING_FROM_PRETRAINED = ledger.declare("embedding_from_pretrained")
DTYPE_CAST = ledger.declare("dtype_cast", needs=(ENGINE_TRACKING,))
TRUE_WEIGHTS = ledger.declare("true_weights", needs=(ENGINE_TRACKING,), reads_alone=True)
LOAD_STATE_DICT = ledger.declare("load_state_dict", needs=(TRUE_WEIGHTS,))
DEEPCOPY = ledger.declare("deepcopy")

PEFT_CREATE = ledger.declare("peft_create", libraries=("peft",))
PEFT_MERGE = ledger.declare("peft_merge", libraries=("peft",))
PEFT_EDIT = ledger.declare("peft_edit", libraries=("peft",))
PEFT_STATE_DICT = ledger.declare("peft_state_dict", libraries=("peft",), reads_alone=True)
PEFT_SAVE = ledger.declare("peft_save", libraries=("peft",), needs=(PEFT_STATE_DICT,))

MODEL_SAVE = ledger.declare("model_save", reads_alone=True)
GENERATE = ledger.declare("generate", libraries=("transformers",), needs=(ENGINELESS_FORWARD,))
FROM_PRETRAINED = ledger.declare("from_pretrained", libraries=("transformers",))
TRAINER_EVALUATE = ledger.declare("trainer_evaluate", libraries=("transformers",), needs=(ENGINE_TRACKING,))
LOAD_ADAPTER = ledger.declare("load_adapter", libraries=("transformers",))
TRAINER_SAVE = ledger.declare("trainer_save", libraries=("transformers",), needs=(MODEL_SAVE, PEFT_STATE_DICT))
DIFFUSERS_LOAD = ledger.declare("diffusers_load", libraries=("diffusers",), needs=(LOAD_STATE_DICT,))

# Names from earlier releases, whose work true_weights now does.
ledger.declare("num_parameters", needs=(TRUE_WEIGHTS,))
ledger.declare("easyanimate", needs=(TRUE_WEIGHTS,))
