"""Checks a history against the providers' structural rules, a module for each provider.

The history must be self-contained (no previous_response_id, conversation or cachedContent).
Unknown block and item types pass, except inside a tool's result, where the set is closed.
Signatures are checked for presence only, and Gemini's for being base64.
"""

from tests.support.wirecheck import anthropic, bedrock, gemini, openai_chat, openai_responses

CHECKS = {
    "openai_chat": openai_chat.check,
    "openai_responses": openai_responses.check,
    "anthropic": anthropic.check,
    "gemini": gemini.check,
    "bedrock": bedrock.check,
}

# Rules that only some models or hosts enforce.
STRICT_ONLY = frozenset(
    {"first-role", "prefill", "id-over-40", "id-reused", "inline-system"}
    | {"name-over-64", "thinking-part", "tool-image", "file-source"}  # openai_chat
    | {"reasoning-id", "reasoning-status", "reasoning-content", "untyped"}  # openai_responses
    | {"name-charset", "fallback-thinking"}  # anthropic
    | {"unsigned", "blank-text"}  # gemini and bedrock
    | {"call-after-model", "old-role", "result-id", "result-mixed", "result-name"}  # gemini
    | {"alternation", "cache-after-file", "id-charset", "result-first", "result-alone"}  # bedrock
)


def problems(format, messages, *, strict=False, system=None):
    """One "[index] rule: detail" for each broken rule. `strict` adds those in STRICT_ONLY."""
    if (
        not isinstance(messages, list)
        or not messages
        or not all(isinstance(m, dict) for m in messages)
    ):
        return ["[*] shape: messages must be a non-empty list of objects"]
    found = CHECKS[format](messages, system)
    return [
        f"{at} {rule}: {detail}" for at, rule, detail in found if strict or rule not in STRICT_ONLY
    ]
