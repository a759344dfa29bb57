"""Live chats, end to end: web processes ask and follow, and worker processes answer."""
