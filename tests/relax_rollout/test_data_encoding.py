"""Chat templates and special tokens, with a real tokenizer class over a tiny vocabulary."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from relax_core import InputError
from relax_rollout import DataConfig, load_data

WORDS = ["<unk>", "<s>", "</s>", "system", "user", "assistant", "hi", "brief", "own", "think"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %} {{ message.role }} {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}{% if thinking %} think{% endif %}"
)
USER = {"role": "user", "content": "hi"}


@pytest.fixture
def encode(tmp_path):
    """A prompt's tokens, spelled out. By default the tokenizer wraps a text in BOS and EOS."""

    def encode(prompt, *, template=TEMPLATE, wrapping="<s> $A </s>", **options):
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
        backend.normalizer = normalizers.Replace("\u200b", "")
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.post_processor = processors.TemplateProcessing(wrapping, special_tokens=[("<s>", 1), ("</s>", 2)])
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        path = tmp_path / "rows.jsonl"
        path.write_text(json.dumps({"input": prompt}))
        data = load_data(DataConfig(prompt_data=str(path), **options), tokenizer, seed=0, max_prompt_tokens=20)
        drawn = data.train.draw(0)
        spelled = " ".join(WORDS[token] for token in drawn.tokens)
        assert drawn.text.replace("<s>", "").strip() == spelled.replace("<s>", "").strip()
        return spelled

    return encode


def test_encoding_gives_plain_text_one_bos_and_no_eos(encode):
    assert encode("hi") == encode("<s>hi") == "<s> hi"
    assert encode("hi", wrapping="$A") == "hi"


def test_encoding_templates_lists_always_and_text_when_asked(encode):
    assert encode([USER]) == encode("hi", apply_chat_template=True) == "<s> user hi assistant"


def test_encoding_leaves_bos_to_the_template(encode):
    assert encode([USER], template=TEMPLATE.removeprefix("{{ bos_token }}")) == "user hi assistant"


def test_encoding_adds_the_system_prompt_unless_the_row_has_one(encode):
    assert encode([USER], system_prompt="brief") == "<s> system brief user hi assistant"
    own = [{"role": "system", "content": "own"}, USER]
    assert encode(own, system_prompt="brief") == "<s> system own user hi assistant"


def test_encoding_passes_arguments_to_the_template(encode):
    assert encode([USER], apply_chat_template_kwargs={"thinking": True}) == "<s> user hi assistant think"


def test_encoding_continues_an_assistant_message_only_when_asked(encode):
    messages = [USER, {"role": "assistant", "content": "think"}]
    continued = encode(messages, apply_chat_template_kwargs={"continue_final_message": True})
    assert continued == "<s> user hi assistant think"
    with pytest.raises(InputError, match="line 1: the prompt ends with an assistant message"):
        encode(messages)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([USER], {"template": None}, "tokenizer has none"),
        ("hi", {"template": None, "apply_chat_template": True}, "tokenizer has none"),
        ("hi", {"system_prompt": "brief", "apply_chat_template": False}, "Set apply_chat_template"),
        ("<s> user hi assistant", {"system_prompt": "brief"}, "line 1: system_prompt cannot be applied"),
        ("<s> user hi assistant", {"apply_chat_template_kwargs": {"thinking": True}}, "kwargs cannot be applied"),
        (
            [USER, {"role": "assistant", "content": "own"}, USER],
            {"template": "{{ messages[-1].content }}"},
            "line 1: .*drops message 1",
        ),
        ([USER], {"template": "{{ raise_exception('roles must alternate') }}"}, "line 1: .*roles must alternate"),
        ("\u200b", {}, "line 1: the prompt has no tokens"),
        ("hi", {"apply_chat_template": True, "rollout_max_prompt_len": 3}, "The shortest has 4"),
    ],
)
def test_encoding_explains_what_it_cannot_encode(encode, prompt, options, message):
    with pytest.raises(InputError, match=message):
        encode(prompt, **options)
