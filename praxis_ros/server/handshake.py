"""The metadata that Runway's protocol sends to a client before its first request."""

from typing import Any

from praxis_ros import __version__
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.inference.endpoint import Description
from praxis_ros.rigs import get_rig
from praxis_ros.server.embodiments import NAMES, VIEW_KEYS, Embodiment
from praxis_ros.server.query import Query, fixed_settings
from praxis_ros.server.schedules import PLAN_KEY

PLAIN_BOUND = (1024, 288)  # pixels, for a checkpoint that was trained without antialiasing


def describe(description: Description, query: Query, arms: Embodiment, task: str) -> dict[str, Any]:
    """The `meta` of the ready message."""
    policy = description.policy
    fixed = fixed_settings(policy)
    stack = (
        _chunked_stack(policy, arms)
        if query.schedule == "chunked"
        else _periodic_stack(policy, query)
    )
    if query.declare_stop_on_fault:
        stack.insert(0, _step("stop_on_fault", 1 if query.schedule == "chunked" else 2))
    return {
        **fixed,
        **arms.meta,
        "policy": "praxis",
        "code_version": f"praxis_ros {__version__}",
        "arm": description.name,
        "bundle_digest": description.digest,
        "stand_in": description.stand_in,
        "notices": description.notices,
        "embodiment": NAMES[policy.rig],
        "control_mode": query.control_mode,
        "schedule": query.schedule,
        "chunk_rows": policy.played_rows,
        "stack_entries": fixed["history_frames"] + 1,
        "action_fps": policy.rate_hz,
        "prompt": task,
        "prompt_overridable": True,
        "rollout_id": query.rollout_id,
        "sample_seed_base": query.sample_seed,
        "compress_images": True,
        "image_codecs": ["jpeg"],
        "local_stack": {"seq": stack},
    }


def stack_keys(policy: PolicySettings, arms: Embodiment) -> list[str]:
    """The keys of which a client keeps a history."""
    return [*(VIEW_KEYS[view][0] for view in policy.views), *arms.state_keys]


def _step(name: str, version: int = 1, **arguments: Any) -> dict[str, Any]:
    """Omits `version` 1: it is the default, and clients of protocol 1 may not know the key."""
    step = {"name": name, "version": version > 1 and version, "args": arguments}
    return {key: value for key, value in step.items() if value}


def _size_step(policy: PolicySettings) -> dict[str, Any]:
    """The step that makes the client scale frames as the policy's first resize would."""
    rig = get_rig(policy.rig)
    width, height = policy.tile_width, rig.native_view[0] * policy.tile_width // rig.native_view[1]
    if rig.fit_box is not None:
        width = height = rig.fit_box
    elif not policy.antialias or height < policy.tile_height:
        width, height = PLAIN_BOUND
    return _step("restrict_image_size", width=width, height=height)


def _chunked_stack(policy: PolicySettings, arms: Embodiment) -> list[dict[str, Any]]:
    steps = [_size_step(policy), _step("chunked_schedule")]
    if policy.max_context_chunks:
        # Half a frame late, so that clock jitter never selects the previous tick.
        past = [(0.5 - back) / policy.rate_hz for back in range(policy.played_rows, 0, -1)]
        keys = stack_keys(policy, arms)
        steps.insert(
            1, _step("temporal_stack", keys=keys, offsets_sec=[*past, 0.0], pad_start=False)
        )
    return steps


def _periodic_stack(policy: PolicySettings, query: Query) -> list[dict[str, Any]]:
    rate, overlaps = policy.rate_hz, query.schedule == "rtc"
    merge = {
        "start": "observation" if overlaps else "after_previous",
        "horizon_sec": None if overlaps else policy.played_rows / rate,
    }
    return [
        _step("trajectory_player", plan_key=PLAN_KEY if overlaps else None, replan_on_error=True),
        _step("periodic", fps=rate, obs_time_key="obs_time_ns"),
        _step(
            "inference_schedule",
            fps=rate,
            obs_time_key="obs_time_ns",
            request_timing={"reference": "every", "seconds": 1 / rate},
            merge=merge,
            latency_estimate=0.0,
        ),
        _size_step(policy),
    ]
