from .book import NeuralNetwork as NeuralNetwork
from .book import neuralNetwork as neuralNetwork
from .data.dataset import Dataset as Dataset
from .data.loading import load_data as load_data
from .data.loading import load_splits as load_splits
from .errors import DivergedError as DivergedError
from .errors import InknetError as InknetError
from .nn.layers import Conv as Conv
from .nn.layers import Dense as Dense
from .nn.layers import Dropout as Dropout
from .nn.layers import MaxPool as MaxPool
from .nn.metrics import Score as Score
from .nn.model import Model as Model
from .nn.model import load_model as load_model
from .reading.results import Reading as Reading
from .reading.pipeline import read as read
from .sweeps.api import Sweep as Sweep
from .sweeps.api import sweep as sweep
from .training.augmentation import Distortion as Distortion
from .training.loop import Progress as Progress
from .training.loop import StopTraining as StopTraining
from .training.loop import train as train
from .training.recipes import RECIPES as RECIPES
from .training.recipes import Recipe as Recipe

__version__: str
