"""Runs a policy for the controller: in this process, in a child process or on a server.

The child process and the server share one protocol: `messages` defines it, `session` is the
policy's side and `tracker` the client's. The transports are shared memory (`process`, `worker`)
and a WebSocket (`remote`, `link`, `praxis_ros.server`).
"""
