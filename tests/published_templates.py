"""The chat templates that model makers publish, as the installed TRL ships them, over a tokenizer of bytes."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"  # Importing it would take seconds.
# TRL's own variants for training are nobody's published template.
NAMES = sorted(file.stem for file in _FOLDER.glob("*.jinja") if "_training" not in file.stem)
BOS, EOS = "<bos>", "<eos>"


def source(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template, *, with_markers=True):
    """It opens a text with BOS unless told not to. Each marker that the template spells is a token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    symbols = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    markers = sorted(set(re.findall(r"""<[^<>\s'"=]+>|\[/?[A-Z_]+\]""", template))) if with_markers else []
    backend.add_special_tokens([marker for marker in markers if not re.search("think|tool_call", marker)])
    backend.add_tokens([marker for marker in markers if re.search("think|tool_call", marker)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template)


@cache
def published(name):
    return tokenizer_for(source(name))
