import pytest

from pipecfg.errors import DataError

pytestmark = pytest.mark.spark


def test_no_secret_is_on_the_command_line_of_the_jvm():
    from pipecfg.engines.spark.start import launch_settings

    def mask(text):
        return text.replace("canary", "***")

    settings = {"spark.master": "local[1]", "spark.driver.memory": "1g", "spark.executorEnv.DB": "db://canary"}
    assert dict(launch_settings(settings, mask)) == {"spark.master": "local[1]", "spark.driver.memory": "1g"}
    with pytest.raises(DataError, match="cannot hold a secret"):
        launch_settings({"spark.driver.extraJavaOptions": "-Dtoken=canary"}, mask)
