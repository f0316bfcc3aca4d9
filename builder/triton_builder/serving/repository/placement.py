"""Keeps a decoding task and its models on one device, so that their cache is not copied between GPUs for each token."""

from typing import Literal

from triton_builder.spec.project import Project

Device = int | Literal["cpu"]  # a GPU's index


def decoding_tasks_over(project: Project, name: str) -> list[str]:
    """Returns the decoding tasks that call `name`, or `name` itself if it is one."""
    return [task for task in project.spec.tasks if project.decodes(task) and name in (task, *project.needs(task))]


def shared_device(project: Project, name: str) -> Device | None:
    """Returns the device of a model whose `instances` name none, or None if it has nothing to do with decoding.

    That is the first GPU that the task or one of its models names, and else GPU 0. Triton's default is an instance on
    every GPU, and a task cannot choose which of them it calls. A task whose decoder keeps to the CPU does so too.
    """
    tasks = decoding_tasks_over(project, name)
    if not tasks:
        return None
    task = project.spec.tasks[tasks[0]]
    decoder = project.spec.models[task.model]
    is_on_cpu = decoder.instances.kind == "cpu" or (decoder.format == "onnx" and decoder.is_quantized)
    is_the_task = name in tasks
    if is_the_task and is_on_cpu:
        return "cpu"
    sections = [task.instances, *(project.spec.models[model].instances for model in project.needs(tasks[0]))]
    return next((index for instances in sections for index in instances.gpus), 0)
