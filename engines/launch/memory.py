"""The GPU memory that an engine takes, estimated from its checkpoints."""

from dataclasses import dataclass

from engines.launch.checkpoints import Checkpoint

MI300X, MI355X = 192 << 30, 288 << 30  # bytes; no AMD GPU has more than the second
USABLE = 0.92  # vLLM's default --gpu-memory-utilization
HOST_GPUS = 8  # of an MI300X or MI355X platform
# What `init` leaves room for:
WORKSPACE = 8 * 10**9  # bytes a GPU, for activations and graphs; assumed
KV_TOKENS = 1 << 18  # 32 requests of 8,192 tokens

_EXPERT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


@dataclass(frozen=True, slots=True)
class Footprint:
    target: Checkpoint
    weights: float  # bytes, the drafter's included
    kv_bytes: int = 2  # for each value

    @property
    def context(self) -> int:
        return self.target.size("max_position_embeddings")

    @property
    def has_experts(self) -> bool:
        return any(map(self.target.size, _EXPERT_KEYS))

    def kv_per_token(self, gpus: int) -> float:
        """Bytes on each GPU, in the layers that keep every token. 0 if the config doesn't say."""
        size = self.target.size
        kinds = self.target.decoder.get("layer_types")
        layers = size("num_hidden_layers") // (size("full_attention_interval") or 1)
        if isinstance(kinds, list):
            layers = sum(kind in ("full_attention", "attention") for kind in kinds)
        if latent := size("kv_lora_rank"):  # every GPU holds all of it
            return layers * (latent + size("qk_rope_head_dim")) * self.kv_bytes
        heads = size("num_attention_heads") or 1
        width = size("head_dim") or size("hidden_size") // heads
        kv_heads = size("num_key_value_heads") or heads
        return layers * 2 * width * max(kv_heads / gpus, 1) * self.kv_bytes

    def kv_tokens(self, gpus: int, memory: float) -> float:
        """What fits beside the weights, with `memory` bytes on each GPU. Negative if they don't."""
        return (memory - self.weights / gpus) / (self.kv_per_token(gpus) or 1)

    def gpus(self, gpu_memory: int) -> int | None:
        """The least tensor parallelism that leaves a useful KV cache, or else the most room."""
        heads = self.target.size("num_attention_heads")
        room = {
            count: self.kv_tokens(count, gpu_memory * USABLE - WORKSPACE)
            for count in (1, 2, 4, HOST_GPUS)
            if heads % count == 0
        }
        roomy = [count for count, tokens in room.items() if tokens >= KV_TOKENS]
        return min(roomy, default=max(room) if room[max(room)] > 0 else None)


def loaded(checkpoint: Checkpoint) -> float:
    """Bytes of weights in memory, where vLLM turns float32 into 16 bits. 0 if unknown."""
    wide = "float32" in (checkpoint.decoder.get("dtype"), checkpoint.decoder.get("torch_dtype"))
    is_quantized = "quantization_config" in (checkpoint.config or {})
    return (checkpoint.weights or 0) / (2 if wide and not is_quantized else 1)


def gb(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e10 else 1}f} GB"
