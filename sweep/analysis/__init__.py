"""Statistics on search results: progress, importances, improvement and recommendations."""
