"""OpenAI's counts for a `prediction`. They go by the text alone, so they are as reproducible as it is."""

from collections.abc import Sequence

from specrace.speculation.drafters.prediction import Place, Prediction


def num_followed(follower: Prediction, output: Sequence[int]) -> int:
    """How many of the predicted tokens appear in the output, in runs of two or more, or at its start."""
    followed, place = set[int](), Place()
    for end, token in enumerate(output, 1):
        if follower.next_token(place) == token:
            followed.update(range(max(place.cursor - min(place.run, 8), 0), place.cursor + 1))
        place = follower.advance(place, tuple(output[max(end - 8, 0) : end]))
    return len(followed)
