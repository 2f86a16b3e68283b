"""`praxis serve`: a bundle behind a WebSocket, for the node and for Runway's clients."""
