"""Runs stock MaxText with its checkpoints on tensorferry: `python -m tensorferry.maxtext MODULE ARGS...`"""

__all__: list[str] = []
