"""LoRA on an embedding model with SentenceTransformerTrainer. It takes Trainer's flags."""

from datasets import load_dataset
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser, set_seed

(args,) = HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
model = SentenceTransformer("encoder")
model.add_adapter(LoraConfig(r=4, task_type="FEATURE_EXTRACTION"))
data = load_dataset("preferences")
trainer = SentenceTransformerTrainer(
    model,
    args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    loss=MultipleNegativesRankingLoss(model),
    evaluator=TripletEvaluator(*data["test"].to_dict().values()),  # It runs on rank 0 alone.
)
trainer.train()
trainer.save_model()
