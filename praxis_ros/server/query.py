"""A session's settings, from the query of Runway's protocol."""

import json
import secrets
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import blend
from praxis_ros.errors import PraxisError
from praxis_ros.rigs.so101 import GRIP_CLOSED, GRIP_OPEN

type Reading = Annotated[float, Meta(ge=-1000, le=1000)]
type Radius = Annotated[float, Meta(ge=0.2, le=1.0)]  # m

YAM_REACH = 0.595  # m, as Runway's server has it
TEXTS = ("prompt", "rollout_id")
SWITCH_WORDS = {"on": True, "yes": True, "off": False, "no": False}
UNSET_WORDS = (None, "", "none", "auto", "default")
# These affect the internals of Runway's server, but not its replies.
IGNORED = (
    *("precompute", "skip_video_decoder", "compile", "cfg_batched", "prompt_style"),
    *("declare_ee_frame", "sg_window", "sg_order"),
)


class Query(msgspec.Struct, kw_only=True):
    """The settings that a client may choose."""

    prompt: str = ""
    rollout_id: str = ""
    sample_seed: Annotated[int, Meta(ge=-(2**62), le=2**62)] = msgspec.field(
        default_factory=lambda: secrets.randbits(31)
    )
    max_chunks_per_episode: Annotated[int, Meta(ge=0)] | None = None
    control_mode: Literal["none", "droid_impedance"] | None = None  # None: the rig's usual one
    return_server_timing: bool = True
    declare_stop_on_fault: bool = True
    schedule: Literal["chunked", "periodic_chunked", "rtc"] = "chunked"
    max_in_flight: Annotated[int, Meta(ge=1, le=16)] = 16
    rtc_stride: Annotated[int, Meta(ge=1, le=20)] = 12
    # YAM only: one radius for both arms, the left and the right one, or none for no limit.
    rtc_reach_max_m: Annotated[tuple[Radius, ...], Meta(max_length=2)] = (YAM_REACH,)
    stack_keys: tuple[str, ...] = ()  # if given, they must be those that the server declares
    grip_closed: Reading = GRIP_CLOSED
    grip_open: Reading = GRIP_OPEN


def fixed_settings(policy: PolicySettings) -> dict[str, Any]:
    """Settings fixed by the export or by this server. A client may send only the same values."""
    sampler, has_history = policy.sampler, policy.max_context_chunks > 0
    return {
        "num_steps": sampler.steps,
        "action_steps": sampler.steps,
        "t_shift": sampler.time_shift,
        "cfg_scale": sampler.action_guidance,
        "cfg_video_scale": sampler.video_guidance,
        "solver": "euler",
        "max_context_chunks": policy.max_context_chunks,
        "context_mode": "observed" if has_history else "stateless",
        "carry_mode": "clean",
        "exec_horizon": policy.played_rows,
        "history_frames": policy.played_rows if has_history else 0,
        "stride": 1,
        "pad_start": False,
        "views": len(policy.views),
        "smoothing": False,
        "record_denoised": False,
        "sample_fps": policy.rate_hz,
        "rtc_rebase_decay": blend.OFFSET_ROWS,
        "rtc_vel_fade": blend.VELOCITY_ROWS,
        "rtc_grip": "cont",
        "rtc_grip_rows": blend.GRIPPER_ROWS,
    }


def parse_query(text: str, policy: PolicySettings) -> Query:
    fixed, chosen = fixed_settings(policy), {}
    for name, word in parse_qsl(text, keep_blank_values=True):
        value = _value(name, word)
        is_unset = value in UNSET_WORDS and name not in (*TEXTS, "control_mode")
        if name == "rtc_reach_max_m":
            chosen[name] = _radii(value)
        elif name == "stack_keys":
            chosen[name] = _items(value)
        elif name in Query.__struct_fields__:
            if not is_unset:
                chosen[name] = value
        elif name in fixed:
            if not is_unset and value != fixed[name]:
                raise PraxisError(
                    f"{name}={word:.40} is not served: this bundle has {name}={fixed[name]}. "
                    "Leave it out, or serve a bundle that was exported with it"
                )
        elif name not in IGNORED:
            known = ", ".join(sorted([*Query.__struct_fields__, *fixed]))
            raise PraxisError(f"unknown session setting {name!r:.40}. Known are {known}")
    try:
        query = msgspec.convert(chosen, Query, strict=False)
    except msgspec.ValidationError as error:
        raise PraxisError(f"a session setting is not valid: {error}") from error
    if query.control_mode is None:
        query.control_mode = "droid_impedance" if policy.rig == "droid" else "none"
    if query.control_mode != "none" and policy.rig != "droid":
        raise PraxisError(f"control_mode={query.control_mode} is for DROID, not {policy.rig}")
    if query.schedule == "rtc" and not policy.max_context_chunks:
        raise PraxisError("schedule=rtc needs history, and this bundle keeps none")
    return query


def _items(value: Any) -> list[Any]:
    """From a JSON list, or from text with commas."""
    if isinstance(value, list):
        return value
    return [item.strip() for item in str(value).split(",") if item.strip()]


def _radii(value: Any) -> list[Any]:
    """As on Runway's server, 1 and `null` are the default, 1.0 is a radius and `none` is off."""
    word = "auto" if value is None else str(value).strip().lower()
    if word in ("auto", "default", "true", "1"):
        return [YAM_REACH]
    return [] if word in ("none", "false", "0") else _items(value)


def _value(name: str, word: str) -> Any:
    """Parsed as JSON if possible, else kept as text."""
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        value = SWITCH_WORDS.get(word.lower(), word)
    return word if name in TEXTS and not isinstance(value, str) else value
