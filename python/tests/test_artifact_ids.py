"""The ids that a turn gives its artifacts."""

from a2ad._artifacts import ArtifactIds
from a2ad._schema import TurnRequest
from a2ad.testing import send


def ids_of(**request):
    ids = ArtifactIds(TurnRequest(**request))
    return [ids.take(name) for name in ("output", "output", "long" * 100)]


def test_equal_output_of_two_tasks_has_different_ids():
    async def agent(turn):
        await turn.write("yes")

    first, second = (send(agent, "hi").task["artifacts"][0]["artifactId"] for _ in range(2))
    assert first != second
    assert len({*ids_of(task_id="a"), *ids_of(task_id="b")}) == 6


def test_a_rerun_makes_the_same_ids():
    first = ids_of(task_id="a")
    assert ids_of(task_id="a", attempt=2, written_artifact_ids=first[:1]) == first


def test_a_rerun_replaces_what_release_2_wrote():
    rerun = ids_of(task_id="a", attempt=2, written_artifact_ids=["output-1", "output-1#2"])
    assert rerun == ["output-1", "output-1#2", ids_of(task_id="a")[2]]
