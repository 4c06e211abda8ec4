"""Carries on the tasks of a recorded store, and shows the steps and the state that each turn finds."""

import a2ad


async def agent(turn):
    charge = await turn.step("charge", lambda: "charged again")
    tip = await turn.step("charge", lambda: "tipped again")
    shipment = await turn.step("ship", lambda: "shipped")
    if not turn.wakes:
        # Saving the state must not lose the results that share its checkpoint.
        turn.state["woken"] = True
        return turn.wait(seconds=0)
    del turn.state["woken"]
    await turn.add_data({"steps": [charge, tip, shipment], "state": turn.state})


a2ad.run(agent)
