from .config import DataConfig as DataConfig
from .config import Source as Source
from .loading import Data as Data
from .loading import load_data as load_data
from .rendering import ChatRenderer as ChatRenderer
