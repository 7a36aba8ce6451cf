"""The suites. Each lists its cases, or in a quick run a few smaller ones."""

from benchmarks.suites import files, headline, models, scale, spine, tables, targets, wide

SUITES = {
    "headline": headline.cases,
    "targets": targets.cases,
    "spine": spine.cases,
    "models": models.cases,
    "tables": tables.cases,
    "files": files.cases,
    "wide": wide.cases,
    "scale": scale.cases,
}
DEFAULT = "headline"
