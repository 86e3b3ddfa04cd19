from specrace.models.tensor_map import map_tensors as map_tensors  # MOVED
from specrace.models.tensor_map import text_model_names as text_model_names  # MOVED
