"""The tool of the recipe in tool_sft.yaml and tool_grpo.yaml."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)
