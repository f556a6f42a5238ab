"""One rank's part of a model, built from Megatron's layers and filled from Hugging Face's files."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import EMBEDDING, FAMILIES, HEAD, unsupported_reason
from relax_backends.megatron.grid import join_grid
from relax_backends.megatron.head import score_shared, whole_samples
from relax_backends.megatron.layers import block_spec, transformer_config
from relax_backends.megatron.library import GPTModel, tensor_parallel
from relax_backends.megatron.micro_batch import MicroBatch, Packer
from relax_backends.megatron.options import check_options
from relax_backends.megatron.pieces import Holdings, Mapper, Share, fill
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.model.spec import ModelSpec
from relax_core import InputError


class ModelShard:
    def __init__(self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig) -> None:
        if reason := unsupported_reason(spec):
            raise InputError(f"Megatron cannot run {spec.name}: {reason}. Use --train-backend torch.")
        check_options(megatron.megatron_options)
        self.spec = spec
        self.grid = grid = join_grid(megatron, spec.device)
        self._source = source = Pretrained(spec)
        self.shapes = source.shapes
        self.config = transformer_config(spec, source, config, megatron)
        self._vocabulary = self.shapes[EMBEDDING][0]
        self._frequencies = source.frequencies.to(spec.device)
        self.module = GPTModel(
            self.config,
            block_spec(self.config, self.shapes),
            vocab_size=self._vocabulary + -self._vocabulary % grid.tensor.size(),
            max_sequence_length=spec.context_length,
            pre_process=grid.is_first_stage,
            post_process=grid.is_last_stage,
            share_embeddings_and_output_weights=HEAD not in self.shapes,
            # `forward` does both itself.
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,
        ).to(spec.device)
        self.packer = Packer(
            context=_share(grid.context),
            sequence_shards=grid.tensor.size() if self.config.sequence_parallel else 1,
            device=spec.device,
        )
        with grid.world.failing_together():
            self.holdings = self._holdings()
        self.load_pretrained(self.holdings)

    def load_pretrained(self, holdings: Holdings) -> None:
        with self.grid.world.failing_together():
            fill(holdings, self._source.read)
        self._source.close()

    def forward(self, batch: MicroBatch) -> Tensor:
        """This stage's output, [tokens, 1, hidden]. Any stage but the first is given its input by the schedule."""
        positions = torch.arange(batch.packing.max_seqlen_q, dtype=torch.float32, device=self.spec.device)
        hidden: Tensor = self.module.decoder(
            hidden_states=self._embed(batch.tokens) if self.grid.is_first_stage else None,
            attention_mask=None,
            rotary_pos_emb=torch.outer(positions, self._frequencies).repeat(1, 2)[:, None, None],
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

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.module.embedding(tokens[None], None)
        if (padding := self._source.padding_token) is not None:
            # transformers does not train the padding token's embedding.
            embedded = torch.where(tokens[:, None, None] == padding, embedded.detach(), embedded)
        if self.config.sequence_parallel:
            embedded = tensor_parallel.scatter_to_sequence_parallel_region(embedded, group=self.grid.tensor)
        return embedded

    def _holdings(self) -> Holdings:
        mapper = Mapper(
            rules=FAMILIES[self.spec.architecture.model_type],
            shapes=self.shapes,
            key_value_heads=self.config.num_query_groups,
            first_layer=min((layer.layer_number - 1 for layer in self.module.decoder.layers), default=0),
            tensor=_share(self.grid.tensor),
            expert=_share(self.grid.expert),
            expert_tensor=_share(self.grid.expert_tensor),
        )
        return {parameter: mapper.pieces(name, parameter.shape) for name, parameter in self.module.named_parameters()}


def _share(group: ProcessGroup) -> Share:
    return Share(group.rank(), group.size())
