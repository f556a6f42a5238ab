"""SGLang processors for media that are already preprocessed, exactly as the trainer sees them.

Given files, SGLang would decode the ids to text and encode them again, choose and resize a video's frames in its own
way, and take a sampled placeholder token for one more image.
"""

import base64
import json
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_batch: Any = import_module("sglang.srt.managers.schedule_batch")
_QwenProcessor: Any = import_module("sglang.srt.multimodal.processors.qwen_vl").QwenVLImageProcessor
_PixtralProcessor: Any = import_module("sglang.srt.multimodal.processors.pixtral").PixtralProcessor

_PREFIX = "relax:"
_FEATURES = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


class _PreparedMedia:
    """Reads what `relax_backends.sglang.media` writes. Other clients' requests get SGLang's own processing."""

    mm_tokens: Any

    async def process_mm_data_async(self, image_data: Any, input_text: Any, *args: Any, **options: Any) -> Any:
        if not (image_data and isinstance(image_data[0], str) and image_data[0].startswith(_PREFIX)):
            processor: Any = super()
            return await processor.process_mm_data_async(image_data, input_text, *args, **options)
        prepared, tokens = json.loads(image_data[0].removeprefix(_PREFIX)), list(input_text)
        if not prepared["items"]:
            return None
        items = [_item(image_data, **item) for item in prepared["items"]]
        positions, mrope = _tensor(image_data, **prepared["positions"]), {}
        if len(positions) > 1:
            delta = (positions.max() + 1 - len(tokens)).reshape(1, 1)
            mrope = {"mrope_positions": positions, "mrope_position_delta": delta}
        return _batch.MultimodalProcessorOutput(
            input_ids=tokens,
            padded_input_ids=_batch.MultimodalProcessorOutput.build_padded_input_ids(tokens, items),
            mm_items=items,
            im_token_id=self.mm_tokens.image_token_id,
            video_token_id=self.mm_tokens.video_token_id,
            audio_token_id=self.mm_tokens.audio_token_id,
            **mrope,
        )


class PreparedQwenMedia(_PreparedMedia, _QwenProcessor):  # type: ignore[misc]
    pass


class PreparedMistralMedia(_PreparedMedia, _PixtralProcessor):  # type: ignore[misc]
    """SGLang's own for Mistral 3 wraps Pixtral's, and fails when the cache is flushed."""

    models = (import_module("sglang.srt.models.mistral").Mistral3ForConditionalGeneration,)


def _item(blobs: list[str], kind: str, identity: str, spans: list[list[int]], inputs: dict[str, Any]) -> Any:
    tensors = {name: _tensor(blobs, **array) for name, array in inputs.items()}
    item = _batch.MultimodalDataItem(
        modality=_batch.Modality[kind.upper()],
        offsets=[tuple(span) for span in spans],
        feature=tensors.pop(_FEATURES[kind]),
        model_specific_data=tensors,
    )
    item.set_identity(bytes.fromhex(identity))
    return item


def _tensor(blobs: list[str], dtype: str, shape: list[int], blob: int) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(blobs[blob])), dtype=getattr(torch, dtype)).view(shape)
