"""Which camera a draft gives to which view."""

import re
from collections.abc import Sequence

from praxis_ros.doctor.findings import Finding, warning
from praxis_ros.doctor.survey import TopicSurvey

# Words in a topic's name that suggest a word in a view's name.
VIEW_WORDS = {
    "wrist": "wrist|hand|gripper|eye_in|(?<![a-z])ee_",
    "exterior": "exterior|external|scene|static|fixed|front|side|top|overhead|base|third",
    "top": "top|head|overhead|high|scene|static|fixed|exterior",
    "left": "left",
    "right": "right",
}


def match_cameras(
    survey: TopicSurvey, views: Sequence[str]
) -> tuple[dict[str, str], list[Finding]]:
    """Topics by view, and a warning for each choice that the topic's name leaves open."""
    in_colour = survey.cameras()
    free = [t for t in in_colour if t.removesuffix("/compressed") not in in_colour.keys() - {t}]
    motion = {topic: survey.motion(topic) for topic in free}

    def fit(view: str, topic: str) -> tuple[float, bool, float]:
        return _name_fit(view, topic), in_colour[topic], motion[topic] * ("wrist" in view or -1)

    topics, warnings, unassigned = {}, [], list(views)
    while unassigned and free:
        pairs = ((view, topic) for view in unassigned for topic in free)
        view, topic = max(pairs, key=lambda pair: fit(*pair))
        topics[view] = topic
        unassigned.remove(view)
        free.remove(topic)
        ties = [other for other in free if fit(view, other)[:2] == fit(view, topic)[:2]]
        if ties or not _is_named_for(view, topic):
            text = f"the {view} camera is a guess: {topic}"
            text += f"; it could as well be {', '.join(ties)}" if ties else ""
            warnings.append(warning("draft", text, f"Look at the canvas; set cameras.{view}.topic"))
    for view in unassigned:
        text = f"no usable camera was found for the {view} view"
        warnings.append(warning("draft", text, f"Set cameras.{view}.topic"))
    return topics, warnings


def _words_in(topic: str) -> set[str]:
    return {word for word, pattern in VIEW_WORDS.items() if re.search(pattern, topic.lower())}


def _name_fit(view: str, topic: str) -> float:
    words = view.split("_")
    score = sum(1 if word in words else -0.5 * (word == "wrist") for word in _words_in(topic))
    return score + (view in topic)


def _is_named_for(view: str, topic: str) -> bool:
    found, words = _words_in(topic), view.split("_")
    return set(words) <= found if "wrist" in words else words[0] in found and "wrist" not in found
