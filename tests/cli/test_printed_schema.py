import json

import jsonschema
from click.testing import CliRunner

from pipecfg.cli import main


def test_the_schema_without_a_config_is_valid_and_knows_the_resources():
    schema = json.loads(CliRunner().invoke(main, ["schema"]).stdout)
    jsonschema.validate({"resources": {"stats": {"type": "properties"}}, "pipeline": ["now"]}, schema)
