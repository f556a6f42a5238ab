from .building import build_agent as build_agent
from .config import AgentConfig as AgentConfig
from .toolbox import load_tools as load_tools
from .user_code import LimitReachedError as LimitReachedError
