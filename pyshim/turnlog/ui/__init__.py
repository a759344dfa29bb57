"""The feed as the streams that front ends read: `ai_sdk` and `ag_ui`."""
