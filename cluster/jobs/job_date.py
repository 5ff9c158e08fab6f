"""The date that a job's chats see. It is settled once, and holds whenever the job resumes."""

import datetime
import json
import logging
from collections.abc import Iterable

from samplepool.cluster.client import PoolClient
from samplepool.cluster.jobs.job_folder import JobFolder
from samplepool.cluster.jobs.manifest import refuse_changed
from samplepool.cluster.model import chat_dates

logger = logging.getLogger("samplepool")


def date_for_new_job(pool: PoolClient) -> str | None:
    """None if the model's chat template reads no date."""
    if not pool.tokenizer or not pool.tokenizer.chat.reads_date:
        return None
    return pool.tokenizer.chat.date or chat_dates.today()


def refuse_other_date(folder: JobFolder, pinned: str | None) -> None:
    """`pinned` is the pool's `chat_date`."""
    if folder.chat_date and pinned:
        refuse_changed({"chat_date": folder.chat_date}, {"chat_date": pinned}, folder.name)


def add_missing_date(folder: JobFolder, pool: PoolClient) -> None:
    """Version 1 stored no date, but its saved answers tell on which day they were made."""
    if folder.chat_date or not pool.tokenizer or not pool.tokenizer.chat.reads_date:
        return
    days = sorted(_days_of_chats(folder.saved_lines()))
    chat_date = pool.tokenizer.chat.date or (days[0] if days else chat_dates.today())
    folder.add_chat_date(chat_date)

    if not days:
        saved = "It has saved no chat"
    elif len(days) == 1:
        saved = f"Its saved chats are from {days[0]}"
    else:
        saved = f"Its saved chats are from {len(days)} days, {days[0]} to {days[-1]}"
    advice = f"; for one date throughout, remove {folder.name}" if {*days} - {chat_date} else ""
    message = "The job in %s stored no date for the chat template. %s, and the rest will see %s%s"
    logger.warning(message, folder.name, saved, chat_date, advice)


def _days_of_chats(lines: Iterable[bytes]) -> set[str]:
    """In this machine's time zone, which is the best guess at that of the earlier runs."""
    bodies = (json.loads(line)["response"]["body"] for line in lines)
    times = (body["created"] for body in bodies if body.get("object") == "chat.completion")
    return {datetime.date.fromtimestamp(created).isoformat() for created in times}
