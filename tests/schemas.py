"""Check a document against one of the published schemas."""

from jsonschema import Draft202012Validator


def validate(document, schema):
    """Unlike ``jsonschema.validate``, leave the slow check of the schema to ``test_schemas.py``."""
    Draft202012Validator(schema).validate(document)
