"""The feed as the streams that front ends read: `ai_sdk` and `ag_ui`."""

from turnlog.ui.statuses import FILE_HEADERS, http_error, http_status

__all__ = ["FILE_HEADERS", "http_error", "http_status"]
