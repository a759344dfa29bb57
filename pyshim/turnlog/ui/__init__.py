"""The feed as the streams that front ends read: `ai_sdk` and `ag_ui`."""

from turnlog.ui.statuses import http_status

__all__ = ["http_status"]
