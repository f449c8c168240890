"""What starts a folder's pipelines by itself."""

from contextlib import AbstractContextManager, nullcontext

from fastapi import APIRouter


def router(service: object) -> APIRouter:
    return APIRouter()


def running(service: object) -> AbstractContextManager[None]:
    return nullcontext()
