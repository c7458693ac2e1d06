"""An OpenAI-compatible streaming proxy that puts TaiChi scheduling in front of vLLM."""

__version__ = "0.3.0"
