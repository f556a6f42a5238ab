"""Images in an agent's messages, against one call of the model's processor on the whole conversation."""

import asyncio
import base64
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agent_runs import ScriptedEngine
from end_to_end.jobs import write_rows
from relax_core import Request, SamplingParams
from relax_core.episode import Episode, Limits
from relax_rollout import DataConfig, load_data
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.content import as_content
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.openai_format import ChatRequest, to_openai
from tiny_multimodal import load_processor, reference_inputs, tiny_multimodal, write_image


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_images_sit_where_the_processor_puts_them_and_a_swapped_one_branches(family):
    processor, files = load_processor(tiny_multimodal(family)), [Path(f"{seed}.png") for seed in range(3)]
    for seed, file in enumerate(files):
        write_image(file, seed=seed)
    write_rows("rows.jsonl", [{"input": "<image>Hi.", "photos": ["0.png"]}])
    config = DataConfig(prompt_data="rows.jsonl", apply_chat_template=True, multimodal_keys={"image": "photos"})
    data = load_data(config, processor.tokenizer, seed=0, max_prompt_tokens=999, processor=processor)
    engine = ScriptedEngine(processor.tokenizer, lambda *_: "Yes")
    request = Request(id="0/0", tokens=(), sampling=SamplingParams(max_new_tokens=99))
    episode = Episode(data.train.draw(0), request, Limits(turns=9, context_length=999), engine.generate)
    conversation = Conversation(ChatFormat(data, processor.tokenizer, [0], None), episode)

    async def talk():
        said = (await conversation.reply(conversation.prompt_messages, ())).message
        history = [
            *conversation.prompt_messages,
            said,
            {"role": "user", "content": as_content(["A", Image.open(files[1])])},
        ]
        await conversation.reply(history, ())
        swapped = [*history[:2], {"role": "user", "content": as_content(["A", files[2].read_bytes()])}, said, said]
        # As an outside agent would send it.
        sent = to_openai(swapped)
        assert sent[0]["content"][0]["image_url"]["url"].endswith(base64.b64encode(files[0].read_bytes()).decode())
        await conversation.reply([message.for_template() for message in ChatRequest(messages=sent).messages], ())
        return history

    history = asyncio.run(talk())

    first, second = episode.branches
    expected = reference_inputs(tiny_multimodal(family), data.render(history), files[:2])["input_ids"][0].tolist()
    assert list(engine.calls[1][0].tokens) == expected
    placeholders = np.flatnonzero(first.tokens == processor.image_token_id)
    assert np.concatenate([item.positions for item in first.media]).tolist() == placeholders.tolist()
    # The tokens alone would pass for an extension.
    assert second.tokens[: len(first.tokens)].tolist() == first.tokens.tolist()
    assert [a.digest == b.digest for a, b in zip(first.media, second.media, strict=True)] == [True, False]
    assert (first.response_length, second.response_length) == (8, 4)
