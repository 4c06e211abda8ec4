"""Agents that ask on terms. Each does what the first word of the task's first message says."""

from datetime import timedelta

from pydantic import BaseModel


class Refund(BaseModel):
    amount: int


async def remind(turn):
    """Asks until it has an answer, and gives the first two questions a deadline."""
    turn.state["turns"] = turn.state.get("turns", 0) + 1
    quoted_in = await turn.step("quote", lambda: turn.state["turns"])
    await turn.write(f"{turn.text} {turn.woken_by} {turn.wakes} quote {quoted_in} turn {turn.state['turns']}")
    if turn.answered_by:
        return None
    return turn.ask("Refund?", timeout=timedelta(seconds=2) if turn.wakes < 2 else None)


async def twice(turn):
    """Lets its second question expire, so that the message of its wake is the answer to the first."""
    if turn.woken_by:
        return f"{turn.woken_by} {turn.text} {turn.answered_by}"
    return turn.ask("Sure?", timeout=1) if turn.answered_by else turn.ask("Refund?", timeout=600)


async def approve(turn, *approvers):
    if turn.answered_by is None:
        return turn.ask("Refund?", approvers=approvers)
    return f"{turn.answered_by} said {turn.text} for {turn.caller}"


async def form(turn, kind):
    if turn.answered_by is None:
        plain = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
        return turn.ask("How much?", schema=Refund if kind == "model" else plain)
    return f"refunded {Refund(**turn.data[0]).amount}"


async def usurp(turn):
    """Tries to approve its child's request, which is another caller's to approve."""
    await turn.call("a", "self", "approve key:bob")
    await turn.await_child("a")
    await turn.answer_child("a", "yes")
    return (await turn.children())["a"].question


async def lapse(turn):
    return turn.woken_by or turn.ask("Refund?", timeout=2)


async def ignore(turn):
    """Sees its child's question, and waits on without answering it."""
    await turn.call("a", "self", "lapse")
    child = (await turn.children())["a"]
    if child.question:
        turn.state["question"] = child.question
    if child.ended:
        return f"{turn.state['question']} {child.reply} {child.question}"
    return turn.wait(children="all")


async def agent(turn):
    name, *arguments = turn.state.setdefault("script", turn.text).split()
    return await globals()[name](turn, *arguments)
