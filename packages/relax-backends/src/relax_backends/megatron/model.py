"""One rank's part of a model, built from Megatron's layers and filled from Hugging Face's files."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from relax_backends.config import TrainerConfig
from relax_backends.megatron.adapters import Adapters
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import FAMILIES, HEAD, deepstack_depth, require_supported
from relax_backends.megatron.head import score_context_parallel, score_vocab_parallel
from relax_backends.megatron.layers import block_spec, transformer_config
from relax_backends.megatron.layout import TOO_SHALLOW
from relax_backends.megatron.library import GPTModel, tensor_parallel
from relax_backends.megatron.media import MediaStage
from relax_backends.megatron.micro_batch import MicroBatch, Packer
from relax_backends.megatron.options import check_options
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.megatron.process_groups import ProcessGroups
from relax_backends.megatron.shards import GroupRank, ShardMap, WeightMapper, load_shards
from relax_backends.model.adapters import adapter_shapes, initial_matrix, is_adapter
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.scoring import Scores, Scoring
from relax_core import InputError


class ModelShard:
    """`shapes` are those of the whole model's trained parameters. `shard_map` has this rank's frozen ones too."""

    def __init__(self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig, *, trains: bool) -> None:
        require_supported(spec, megatron.megatron_options if trains else None)
        check_options(megatron.megatron_options)
        self.spec = spec
        self.groups = groups = ProcessGroups(megatron, spec.device)
        self._source = source = Pretrained(spec)
        frozen = spec.media_family.encoders if spec.media_family and spec.freeze_encoders else ()
        self.base_shapes = {name: shape for name, shape in source.shapes.items() if not name.startswith(frozen)}
        self.shapes = adapter_shapes(spec) if spec.lora else self.base_shapes
        self.config = transformer_config(spec, source, config, megatron)
        self.embedding, self._vocabulary = source.embedding, source.shapes[source.embedding][0]
        self._frequencies, self._axes = source.frequencies.to(spec.device), source.axes.to(spec.device)
        self.module = GPTModel(
            self.config,
            block_spec(self.config, spec, source),
            vocab_size=self._vocabulary + -self._vocabulary % groups.tensor.size(),
            max_sequence_length=spec.context_length,
            pre_process=groups.is_first_stage,
            post_process=groups.is_last_stage,
            share_embeddings_and_output_weights=HEAD not in source.shapes,
            # Our `forward` applies the rotary positions and scatters the embeddings itself.
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,
        )
        self.packer = Packer(
            context=_group_rank(groups.context),
            sequence_shards=groups.tensor.size() if self.config.sequence_parallel else 1,
            sequence_rank=groups.tensor.rank() if self.config.sequence_parallel else 0,
            spec=spec,
        )
        with groups.world.failing_together():
            self._media = self._media_stage() if spec.media_family and groups.is_first_stage else None
            self.module.to(spec.device).requires_grad_(trains and not spec.lora)
            mapper = self._mapper()
            self.shard_map = {
                local: mapper.shards(name, local.shape) for name, local in self.module.named_parameters()
            }
            self.adapters = None
            if spec.lora:
                scale = spec.lora.adapter_alpha / spec.lora.lora_rank
                self.adapters = Adapters(self.module, mapper, groups, self.shapes, scale)
                self.shard_map |= self.adapters.shard_map
        if self._media and frozen:
            self._media.encoders.requires_grad_(False)
        self.load_pretrained(self.shard_map)

    def load_pretrained(self, shard_map: ShardMap) -> None:
        # Each expert of a layer takes its block of the same few matrices.
        initial = lru_cache(4)(lambda name: initial_matrix(name, self.shapes[name]))

        def read(name: str, index: Sequence[slice]) -> Tensor:
            return initial(name)[tuple(index)] if is_adapter(name) else self._source.read(name, index)

        with self.groups.world.failing_together():
            load_shards(shard_map, read)
        self._source.close()

    def forward(self, batch: MicroBatch) -> Tensor:
        """This stage's output, [tokens, 1, hidden]. Any stage but the first is given its input by the schedule."""
        embedded, deep = self._embed(batch) if self.groups.is_first_stage else (None, None)
        if embedded is not None and torch.is_grad_enabled():
            # Under LoRA it is frozen, and recomputation would then give the layers no gradient.
            embedded = embedded if embedded.requires_grad else embedded.detach().requires_grad_()
        hidden: Tensor = self.module.decoder(
            hidden_states=embedded,
            context=deep,
            attention_mask=None,
            rotary_pos_emb=(batch.positions.T.index_select(1, self._axes) * self._frequencies)[:, None, None],
            packed_seq_params=batch.packing,
        )
        return hidden

    def score(self, hidden: Tensor, batch: MicroBatch, scoring: Scoring) -> Scores:
        """From the last stage's output to the scores of all the micro-batch's trained tokens."""
        group = self.groups.tensor
        # Either way, the backward pass sums the ranks' gradients of the hidden states.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
        weight = self.module.output_layer.weight
        if weight is None:
            weight = self.module.shared_embedding_or_output_weight()
        hidden, context = hidden[:, 0].index_select(0, batch.rows), self.groups.context
        temperature = scoring.temperature or 1.0  # Greedy log-probs are unscaled, as in the engine.
        score = partial(
            score_vocab_parallel, hidden, weight, batch.targets, temperature, vocabulary=self._vocabulary, group=group
        )
        return score_context_parallel(score, scoring.extra(batch.samples), batch, context)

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
        scatter = partial(tensor_parallel.scatter_to_sequence_parallel_region, group=self.groups.tensor)
        return scatter(embedded), None if deep is None else scatter(deep)

    def _media_stage(self) -> MediaStage:
        layers, depth = self.module.decoder.layers, deepstack_depth(self.spec.architecture)
        if len(layers) < depth:
            raise InputError(f"The pipeline's layout {TOO_SHALLOW.format(depth=depth)}.")
        stage = MediaStage(self.spec, layers, recomputes=self.config.recompute_granularity == "full")
        # As a submodule, they are covered by Megatron's gradient buffers and optimizers.
        self.module.encoders = stage.encoders
        return stage

    def _mapper(self) -> WeightMapper:
        return WeightMapper(
            rules=FAMILIES[self.spec.text_config.model_type],
            shapes=self.base_shapes,
            key_value_heads=self.config.num_query_groups,
            first_layer=min((layer.layer_number - 1 for layer in self.module.decoder.layers), default=0),
            tensor=_group_rank(self.groups.tensor),
            expert=_group_rank(self.groups.expert),
            expert_tensor=_group_rank(self.groups.expert_tensor),
            body=self.spec.language_model,
        )


def _group_rank(group: ProcessGroup) -> GroupRank:
    return GroupRank(group.rank(), group.size())
