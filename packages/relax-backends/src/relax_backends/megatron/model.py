"""One rank's part of a model, built from Megatron's layers and filled from Hugging Face's files."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import FAMILIES, HEAD, deepstack_depth, unsupported_reason
from relax_backends.megatron.grid import join_grid
from relax_backends.megatron.head import score_shared, whole_samples
from relax_backends.megatron.layers import block_spec, transformer_config
from relax_backends.megatron.layout import TOO_SHALLOW
from relax_backends.megatron.library import GPTModel, tensor_parallel
from relax_backends.megatron.media import MediaStage
from relax_backends.megatron.micro_batch import MicroBatch, Packer
from relax_backends.megatron.options import check_options
from relax_backends.megatron.pieces import Holdings, Mapper, Share, fill, whole
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.model.spec import ModelSpec
from relax_core import InputError


class ModelShard:
    """`shapes` are those of the whole model's trained parameters. `holdings` has this rank's frozen ones too."""

    def __init__(self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig, *, trains: bool) -> None:
        if reason := unsupported_reason(spec, megatron.megatron_options if trains else None):
            raise InputError(f"Megatron cannot run {spec.name}: {reason}. Use --train-backend torch.")
        check_options(megatron.megatron_options)
        self.spec = spec
        self.grid = grid = join_grid(megatron, spec.device)
        self._source = source = Pretrained(spec)
        frozen = spec.media_family.encoders if spec.media_family and spec.freeze_encoders else ()
        self.shapes = {name: shape for name, shape in source.shapes.items() if not name.startswith(frozen)}
        self.config = transformer_config(spec, source, config, megatron)
        self._vocabulary = self.shapes[source.embedding][0]
        self._frequencies, self._axes = source.frequencies.to(spec.device), source.axes.to(spec.device)
        self.module = GPTModel(
            self.config,
            block_spec(self.config, spec, source),
            vocab_size=self._vocabulary + -self._vocabulary % grid.tensor.size(),
            max_sequence_length=spec.context_length,
            pre_process=grid.is_first_stage,
            post_process=grid.is_last_stage,
            share_embeddings_and_output_weights=HEAD not in self.shapes,
            # `forward` does both itself.
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,
        )
        self.packer = Packer(
            context=_share(grid.context),
            sequence_shards=grid.tensor.size() if self.config.sequence_parallel else 1,
            spec=spec,
        )
        with grid.world.failing_together():
            self._media = self._media_stage() if spec.media_family and grid.is_first_stage else None
            self.module.to(spec.device).requires_grad_(trains)
            self.holdings = self._holdings()
        if self._media and frozen:
            self._media.encoders.requires_grad_(False)
        self.load_pretrained(self.holdings)

    def load_pretrained(self, holdings: Holdings) -> None:
        with self.grid.world.failing_together():
            fill(holdings, self._source.read)
        self._source.close()

    def forward(self, batch: MicroBatch) -> Tensor:
        """This stage's output, [tokens, 1, hidden]. Any stage but the first is given its input by the schedule."""
        embedded, deep = self._embed(batch) if self.grid.is_first_stage else (None, None)
        hidden: Tensor = self.module.decoder(
            hidden_states=embedded,
            context=deep,
            attention_mask=None,
            rotary_pos_emb=(batch.positions.T.index_select(1, self._axes) * self._frequencies)[:, None, None],
            packed_seq_params=batch.packing,
        )
        return hidden

    def score(self, hidden: Tensor, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
        """From the last stage's output to the log-probs and entropies of all the micro-batch's trained tokens."""
        group = self.grid.tensor
        # Either way, the backward pass sums the ranks' gradients of the hidden states.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
        weight = self.module.output_layer.weight
        if weight is None:
            weight = self.module.shared_embedding_or_output_weight()
        # Greedy log-probs are unscaled, as in the engine.
        log_probs, entropy = score_shared(
            hidden[:, 0].index_select(0, batch.rows),
            weight,
            batch.targets,
            temperature or 1.0,
            self._vocabulary,
            group,
        )
        return whole_samples(log_probs, batch, self.grid.context), whole_samples(entropy, batch, self.grid.context)

    def _embed(self, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """The first layer's input, and any features that are added after it."""
        tokens, deep = batch.tokens, None
        embedded: Tensor = self.module.embedding(tokens[None], None)
        if (padding := self._source.padding_token) is not None:
            # transformers does not train the padding token's embedding.
            embedded = torch.where(tokens[:, None, None] == padding, embedded.detach(), embedded)
        if self._media and batch.media:
            embedded, deep = self._media.insert(embedded, batch.media)
        if not self.config.sequence_parallel:
            return embedded, deep
        scatter = partial(tensor_parallel.scatter_to_sequence_parallel_region, group=self.grid.tensor)
        return scatter(embedded), None if deep is None else scatter(deep)

    def _media_stage(self) -> MediaStage:
        layers, depth = self.module.decoder.layers, deepstack_depth(self.spec.architecture)
        if len(layers) < depth:
            raise InputError(f"The pipeline's layout {TOO_SHALLOW.format(depth=depth)}.")
        stage = MediaStage(self.spec, layers, recomputes=self.config.recompute_granularity == "full")
        # There Megatron's gradient buffers and optimizers find them.
        self.module.encoders = stage.encoders
        return stage

    def _holdings(self) -> Holdings:
        mapper = Mapper(
            rules=FAMILIES[self.spec.text_config.model_type],
            shapes=self.shapes,
            key_value_heads=self.config.num_query_groups,
            first_layer=min((layer.layer_number - 1 for layer in self.module.decoder.layers), default=0),
            tensor=_share(self.grid.tensor),
            expert=_share(self.grid.expert),
            expert_tensor=_share(self.grid.expert_tensor),
            body=self.spec.language_model,
        )
        return {
            parameter: whole(name.removeprefix("encoders."), parameter.shape)
            if name.startswith("encoders.")
            else mapper.pieces(name, parameter.shape)
            for name, parameter in self.module.named_parameters()
        }


def _share(group: ProcessGroup) -> Share:
    return Share(group.rank(), group.size())
