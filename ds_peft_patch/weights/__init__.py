"""One partitioned weight: its states, gathering, writing, and how it behaves as a tensor.

The other parts take the names below from here, and the verbs from `gather`, `write`, `convert` and `transfer`.
"""

from ds_peft_patch.weights.finding import first_weight, modules_under, weight_of, weights_among, weights_in
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import PIN, Hold, State, Weight, placeholders
