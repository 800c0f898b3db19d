"""Settings as people write them, from every source, and what each mistake is answered with."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.addresses import Address, base_url
from gateway.config.load import load_config
from gateway.config.names import ALL_NAMES
from gateway.config.settings import ProcessSettings, RouteSettings, SettingsError, show_setting
from gateway.config.values import OFF
from tests.support.gateway import config_of, variables

URL = "http://127.0.0.1:9001/v1"
OTHER_URL = "http://127.0.0.1:9002/v1"
SECRET = "sk-Secret123"
REFERENCE = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads in an empty directory, with the given text as `.env` and as the TOML file."""
    monkeypatch.chdir(tmp_path)

    def load(environment=None, *, flags=None, dotenv="", toml=None):
        environment = dict(environment or {})
        Path(".env").write_bytes(dotenv if isinstance(dotenv, bytes) else dotenv.encode())
        if toml is not None:
            Path("g.toml").write_text(toml, encoding="utf-8")
            environment["GATEWAY_CONFIG"] = "g.toml"
        return load_config(flags or {}, environment, Path(".env"))

    return load


def refusal(load, *arguments, **options):
    with pytest.raises(SettingsError) as raised:
        load(*arguments, **options)
    assert "\n" not in str(raised.value) and SECRET.lower() not in str(raised.value).lower()
    return str(raised.value)


def value_of(name, text):
    config = config_of(**{"upstream": URL, name: text})
    return getattr(config.process if name in ProcessSettings.model_fields else config.routes.default, name)


@pytest.mark.parametrize(("sources", "source"), [(4, "flag"), (3, "environment"), (2, ".env"), (1, "g.toml")])
def test_each_source_beats_those_below_it(load, sources, source):
    config = load(
        {"GATEWAY_BACKOFF": "3"} if sources >= 3 else {},
        flags={"backoff": "4"} if sources >= 4 else {},
        dotenv="GATEWAY_BACKOFF=2" if sources >= 2 else "",
        toml=f'upstream = "{URL}"\nbackoff = 1',
    )
    assert (config.routes.default.backoff, config.given["default"]["backoff"].source) == (sources, source)


def test_a_routes_own_value_beats_an_inherited_one_from_any_source(load):
    config = load(flags={"upstream": URL, "backoff": "4", "max_attempts": "9"}, toml="[routes.own]\nbackoff = 1")
    assert (config.routes.by_name["own"].backoff, config.routes.by_name["own"].max_attempts) == (1, 9)


def test_what_a_named_route_inherits():
    routes = config_of(
        upstream=URL,
        api_key=SECRET,
        headers="a=b",
        token_field="max_tokens",
        models="m*",
        model="m",
        fallbacks="same",
        idle_timeout="7",
        routes__same__backoff="1",
        routes__apart__upstream=URL,
    ).routes.by_name
    same, apart = routes["same"], routes["apart"]
    assert (same.api_key, same.headers, same.token_field) == (SECRET, ((b"a", b"b"),), "max_tokens")
    assert (apart.api_key, apart.headers, apart.token_field) == (None, (), "auto")
    for route in (same, apart):
        assert (route.models, route.model, route.fallbacks, route.idle_timeout) == ((), None, (), 7)


def test_a_route_knows_what_was_set_on_it():
    routes = config_of(upstream=URL, idle_timeout="7", listen="1", routes__a__backoff="1").routes.by_name
    assert [route.own_settings for route in routes.values()] == [{"upstream", "idle_timeout"}, {"backoff"}]


def test_a_pool_needs_no_upstream():
    routes = config_of(pool="b,a", routes__a__upstream=f"{URL}/a", routes__b__upstream=f"{URL}/b").routes
    assert [(member.name, member.pool) for member in routes.members(routes.default)] == [("b", ()), ("a", ())]
    assert routes.default.upstream == routes.by_name["b"].upstream


def test_clients_are_inherited_until_a_route_says_otherwise():
    routes = config_of(
        upstream=URL, client_keys="web:k1,batch:k2", clients="web", routes__a__model="m", routes__b__clients="*"
    ).routes.by_name
    assert [route.clients for route in routes.values()] == [("web",), ("web",), ()]


@pytest.mark.parametrize("empty", ["", "  ", '""', "' '"])
def test_an_empty_value_is_unset(load, empty):
    everything = variables(dict.fromkeys(ALL_NAMES, empty)) | {"GATEWAY_ROUTES__X__MODEL": empty}
    config = load(everything, dotenv=f"GATEWAY_UPSTREAM={URL}")
    plain = config_of(upstream=URL)
    assert (config.routes.by_name, config.process) == (plain.routes.by_name, plain.process)


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("idle_timeout", ["30", "30s", " 30 S ", '"30s"', "'30'", "0.5m", "30000MS", "30 seconds", "30s\r"], 30),
        ("total_timeout", ["1h30m", "90m", "1.5H", "5_400"], 5400),
        ("idle_timeout", ["auto", " AUTO"], None),
        ("max_response_bytes", ["64000", "64KB", "64 kb", "0.064MB", "64_000"], 64000),
        ("max_response_bytes", ["1MiB", "1mib", "1024KiB", "1Mi", "1048576.0"], 2**20),
        ("max_output_tokens", ["4096", " 4096 ", "4_096", "4096.0"], 4096),
        ("retry_budget", ["0.25", ".25", "25%"], 0.25),
        ("token_field", ["MAX_TOKENS"], "max_tokens"),
        ("allow_anonymous", ["true", "True", "YES", "on", "1"], True),
        ("allow_anonymous", ["false", "No", "OFF", "0"], False),
        ("models", ["Qwen*,b", " Qwen* , b, ", '"Qwen*,b"'], ("Qwen*", "b")),
        ("continue_on", ["Interruption, LENGTH"], ("interruption", "length")),
        ("api_key", [SECRET, f" {SECRET}\n", f'"{SECRET}"', f"Bearer {SECRET}"], SECRET),
        ("api_key", ["None", "NONE"], "none"),
        ("api_key", ["pa$sword"], "pa$sword"),
        ("headers", ["A=x,y,B=z=", " a = x,y , b=z= ,", 'a="x,y"\nb=z='], ((b"a", b"x,y"), (b"b", b"z="))),
        ("headers", ['baggage="a=1,b=2"'], ((b"baggage", b"a=1,b=2"),)),
        ("headers", ['config={"a":1,"b":"c"}'], ((b"config", b'{"a":1,"b":"c"}'),)),
        ("client_keys", ["k1, web: k2", "k1\nweb:k2"], {b"k1": "client-1", b"k2": "web"}),
        ("listen", ["9000", ":9000", "127.0.0.1:9000", "http://127.0.0.1:9000/"], Address("127.0.0.1", 9000)),
        ("listen", ["[::1]:9000"], Address("::1", 9000)),
        ("backoff", ["0", "off"], 0),
        ("rate_limit_wait", ["0", "off"], 0),
        ("hedge_after", ["auto"], None),
        ("hedge_after", ["0", "off"], OFF),
        ("retry_on", ["404, My_Code,1302"], ("404", "my_code", "1302")),
        ("allowed_paths", ["Guarded, /v1/audio/*"], ("guarded", "/v1/audio/*")),
        ("upstream", ["openai", "OpenAI"], base_url("https://api.openai.com/v1")),
    ],
)
def test_spellings_of_one_value(name, texts, value):
    assert [value_of(name, text) for text in texts] == [value] * len(texts)


@pytest.mark.parametrize("name", [name for name in ALL_NAMES if re.search("timeout|bytes|tokens|flight|budget", name)])
def test_zero_and_off_switch_a_limit_off(name):
    assert [value_of(name, text) for text in ("0", "off", " OFF ")] == [OFF] * 3


def test_defaults_that_follow_other_settings():
    def route(**settings):
        return config_of(upstream=URL, **settings).routes.default

    assert [route(idle_timeout=idle).progress_timeout for idle in ("auto", "5s", "1h", "off")] == [600, 600, 3600, OFF]
    assert [route(max_attempts=attempts).nonstream_max_attempts for attempts in (1, 3, 9)] == [1, 3, 3]


@pytest.mark.parametrize(
    ("name", "texts", "fix"),
    [
        ("idle_timeout", ["-1", "1,5", "soon", "1d", "nan", "inf", "1h30", "30s # half a minute"], "such as 30"),
        ("max_response_bytes", ["1M", "64k", "1.5", "64.000", "1,048,576", "-1", "9" * 400], "such as 4096"),
        ("max_output_tokens", ["4k", "4,096", "4.096", "-1", "9" * 5000], "whole number"),
        ("max_attempts", ["0", "off"], "1 means no retries"),
        ("retry_on", ["5xx", "50x", "500-599", "200", "404 409"], "each status"),
        ("allowed_paths", ["all", "v1/files", ","], "slash"),
        ("upstream", ["opnai"], "one of openai"),
        ("token_field", ["n_predict"], "max_completion_tokens"),
        (
            "upstream",
            ["localhost:11434", "ftp://host", "http://", "http://[", "http://h:0", "http://h:99999"],
            "such as",
        ),
        ("upstream", [f"{URL}/chat/completions", f"{URL}/messages/", f"{URL}/m:generateContent"], "without the"),
        ("upstream", [f"http://user:{SECRET}@host"], "API_KEY"),
        ("upstream", [f"{URL},{OTHER_URL}"], "FALLBACKS"),
        ("api_key", [f"{SECRET}\nmore", f"“{SECRET}”"], "ASCII"),
        ("api_key", ["$OPENAI_API_KEY", "${KEY}", "$(KEY)"], "expanded"),
        ("upstream", [f"{URL}?key=${{KEY}}", f"{URL}?key=$MY_KEY&v=1"], "expanded"),
        ("client_keys", ["web:${KEY}", "${KEY:-k}", "$WEB_KEY,k2"], "expanded"),
        ("client_keys", [f'["{SECRET}"]', f"{SECRET} k2", "web:"], "name:key"),
        ("headers", [f"Authorization: Bearer {SECRET}", '{"a":"b"}', "a=b\nc: d", "X Title=a"], "name=value"),
        ("headers", ["Content-Length=1"], "remove content-length"),
        ("models", ['["a","b"]', '"a","b"', "a;b", "a b"], "commas"),
        ("listen", ["0.0.0.0", "::1:80", "host:70000"], "host:port"),
        ("allowed_origins", ["app.example.com", "https://app.example.com/chat"], "without a path"),
    ],
)
def test_a_bad_value_names_its_variable_and_the_fix(name, texts, fix):
    for text in texts:
        message = refusal(value_of, name, text)
        assert message.startswith(f"GATEWAY_{name.upper()} (environment)") and fix in message


@pytest.mark.parametrize("name", sorted(ALL_NAMES))
def test_a_secret_in_the_wrong_variable_is_not_repeated(load, name):
    # Not ASCII either, so that the settings which take a key refuse it too. Only a model's name can be anything.
    environment = variables({"upstream": URL, name: f"{SECRET} é"})
    if name == "model":
        assert load(environment).routes.default.model == f"{SECRET} é"
    else:
        assert f"GATEWAY_{name.upper()}" in refusal(load, environment)


@settings(max_examples=300)
@given(
    st.sampled_from([name for name in ALL_NAMES if name != "config" and not name.endswith("_file")]),
    st.text("019._-,:/[]*%= \n\"'é²٣smhkbe\udcff", max_size=8),
)
def test_any_text_is_a_value_or_an_error_that_names_the_variable(name, text):
    try:
        config = config_of(**{"upstream": URL, name: text})
    except SettingsError as error:
        assert f"GATEWAY_{name.upper()}" in str(error)
    else:
        assert show_setting(config.process if name in ProcessSettings.model_fields else config.routes.default, name)


@pytest.mark.parametrize(
    ("variable", "fix"),
    [
        ("GATEWAY_IDLE_TIMOUT", "GATEWAY_IDLE_TIMEOUT?"),
        ("GATEWAY_IDLETIMEOUT", "GATEWAY_IDLE_TIMEOUT?"),
        ("GATEWAY_IDLE_TIMEOUT_SECONDS", "GATEWAY_IDLE_TIMEOUT?"),
        ("GATWAY_IDLE_TIMEOUT", "GATEWAY_IDLE_TIMEOUT?"),
        ("GATEWAY_UPSTREAM_URL", "GATEWAY_UPSTREAM?"),
        ("GATEWAY_CONFIG_FILE", "GATEWAY_CONFIG?"),
        ("GATEWAY_CLIENT_KEY", "GATEWAY_CLIENT_KEYS?"),
        ("GATEWAY_MAX_TOKENS", "GATEWAY_MAX_OUTPUT_TOKENS?"),
        ("GATEWAY_MODLE", "GATEWAY_MODEL?"),
        ("GATEWAY_MAX_CONNECTIONS", "GATEWAY_MAX_CONCURRENCY?"),
        ("GATEWAY_MAX_RETRIES", "GATEWAY_MAX_ATTEMPTS?"),
        ("GATEWAY_ROUTES__FAST__APIKEY", "GATEWAY_ROUTES__FAST__API_KEY?"),
        ("GATEWAY_ROUTES__FAST__PORT", "--help"),
        ("GATEWAY_ROUTES__FAST__LISTEN", "set GATEWAY_LISTEN"),
        ("GATEWAY_ROUTES_FAST_UPSTREAM", "GATEWAY_ROUTES__<NAME>__<SETTING>"),
        ("GATEWAY_ROUTE__FAST__UPSTREAM", "GATEWAY_ROUTES__<NAME>__<SETTING>"),
        ("GATEWAY_ROUTES__FAST_URL", "GATEWAY_ROUTES__<NAME>__<SETTING>"),
        ("GATEWAY_FAST__UPSTREAM", "GATEWAY_ROUTES__<NAME>__<SETTING>"),
    ],
)
def test_a_near_miss_stops_start_up(load, variable, fix):
    for source in ({"environment": {variable: SECRET}}, {"dotenv": f"{variable}={SECRET}"}):
        message = refusal(load, flags={"upstream": URL}, **source)
        assert message.startswith(variable) and fix in message


OTHER_PROGRAMS = {
    "GATEWAY_PORT": "tcp://10.0.0.1:80",
    "GATEWAY_PORT_80_TCP_ADDR": "10.0.0.1",
    "GATEWAY_SERVICE_HOST": "10.0.0.1",
    "GATEWAY_SERVICE_PORT_HTTP": "80",
    "GATEWAY_UPSTREAM_PORT": "tcp://10.0.0.2:80",
    "GATEWAY_MODELS_SERVICE_HOST": "10.0.0.3",
    "GATEWAY_URL": "http://gateway",
    "GATEWAY_BASE_URL": "http://gateway",
    "GATEWAY_API_URL": "http://gateway",
    "GATEWAY_TOKEN": SECRET,
    "GATEWAY_MODE": "production",
    "GATEWAY_CALLBACK": "http://app/done",
    "GATEWAY_DB_TIMEOUT": "5",
    "GATEWAY_INTERFACE": "CGI/1.1",
    "GATEWAY": "10.0.0.1",
    "AI_GATEWAY_API_KEY": SECRET,
    "LLMGATEWAY_API_KEY": SECRET,
    "OPENAI_API_KEY": SECRET,
    "RETRIES_BACKOFF": "5",
}


def test_other_programs_variables_are_ignored(load):
    lines = [f"{name}={value}" for name, value in OTHER_PROGRAMS.items()] + ["set -a", "GATEWAY_URL: here", "BARE"]
    config = load(OTHER_PROGRAMS, dotenv="\n".join([*lines, f"GATEWAY_UPSTREAM={URL}"]))
    assert {route: list(given) for route, given in config.given.items()} == {"default": ["upstream"]}


def test_a_route_may_be_named_like_a_kubernetes_service():
    assert list(config_of(routes__self_service_portal__upstream=URL).routes.by_name) == ["self_service_portal"]


def test_a_dotenv_file_as_editors_and_shells_leave_it(load):
    lines = [
        f"\ufeffexport GATEWAY_UPSTREAM = '{URL}'  # local",
        f"OUR_KEY={SECRET}",
        "GATEWAY_API_KEY=${OUR_KEY}",
        "# GATEWAY_BACKOFF=never",
        "GATEWAY_MODEL= # none yet",
        "GATEWAY_BACKOFF",
    ]
    route = load(dotenv="\r\n".join(lines)).routes.default
    assert (str(route.upstream), route.api_key, route.model, route.backoff) == (URL, SECRET, None, 0.5)


@pytest.mark.parametrize("earlier", ["", "TEAM=", "TEAM=${ELSEWHERE}"], ids=["undefined", "empty", "by way of another"])
@pytest.mark.parametrize(
    "line",
    [
        "GATEWAY_CLIENT_KEYS=${TEAM}",
        f"GATEWAY_CLIENT_KEYS=web:{SECRET},${{TEAM}}",
        "GATEWAY_CLIENT_KEYS_FILE=${TEAM}",
        "GATEWAY_API_KEY=sk-${TEAM}",
        'GATEWAY_ROUTES__A__HEADERS="Authorization=Bearer ${TEAM}"',
        f"GATEWAY_ROUTES__A__UPSTREAM={URL}?key=${{TEAM}}",
    ],
)
def test_a_secret_that_refers_to_nothing_stops_start_up(load, earlier, line):
    message = refusal(load, flags={"upstream": URL}, dotenv=f"{earlier}\n{line}")
    assert message.startswith(line.partition("=")[0]) and "} has no value" in message


def test_references_that_need_no_value(load):
    lines = ["API_KEY=${A:-spare}", "CLIENT_KEYS=${B:-}", "HEADERS=${C}", "BACKOFF=${D}", "MODEL=${E}"]
    config = load(
        {"GATEWAY_HEADERS": "a=b", "E": "m"},
        dotenv="\n".join(f"GATEWAY_{line}" for line in lines),
        toml=f"upstream = '{URL}'\nbackoff = 7",
    )
    route = config.routes.default
    assert (route.api_key, config.process.client_keys, route.backoff, route.model) == ("spare", {}, 7, "m")


@pytest.mark.parametrize(
    ("dotenv", "fix"),
    [
        (f'GATEWAY_API_KEY="{SECRET}', "NAME=value"),
        (f"GATEWAY_API_KEY: {SECRET}", "NAME=value"),
        (f"set GATEWAY_ROUTES__A__API_KEY={SECRET}", "NAME=value"),
        ('OTHER="unclosed\nGATEWAY_BACKOFF="1"', "GATEWAY_BACKOFF"),
        ("GATEWAY_BACKOFF=1".encode("utf-16"), "UTF-8"),
        ("GATEWAY_BACKOFF=1".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_setting_is_never_lost_in_a_broken_dotenv_file(load, dotenv, fix):
    assert fix in refusal(load, flags={"upstream": URL}, dotenv=dotenv)


def test_toml_says_what_variables_say(load):
    from_toml = load(
        toml=f"""
        upstream = "{URL}"
        idle-timeout = 1.5
        max_response_bytes = false
        allow_anonymous = true
        client_keys = {{ web = "k1", batch = "k2" }}
        fallbacks = ["Spare-One"]
        [headers]
        baggage = "a=1,b=2"
        config = '{{"a":"b"}}'
        [routes.spare-one]
        MODELS = ["a*", "b"]
        """
    )
    from_variables = config_of(
        upstream=URL,
        idle_timeout="1500ms",
        max_response_bytes="off",
        allow_anonymous="true",
        client_keys="web:k1,batch:k2",
        fallbacks="spare_one",
        headers='baggage="a=1,b=2",config={"a":"b"}',
        routes__spare_one__models="a*,b",
    )
    assert (from_toml.routes.by_name, from_toml.process) == (from_variables.routes.by_name, from_variables.process)


@pytest.mark.parametrize(
    ("toml", "fix"),
    [
        (f"api_key = {SECRET}", "line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("backoff = " + "9" * 5000, "not valid TOML"),
        ("idle_timout = 1", "did you mean idle_timeout?"),
        ("colour = 1", "colour (g.toml) is not a setting"),
        ("[[routes]]\nname = 'a'", "[routes.<name>]"),
        ("[route.a]\nbackoff = 1", "[routes.<name>]"),
        ("[model]\nname = 'm'", "not as a table"),
        ("[routes.a]\nbackoff = 'soon'", "routes.a.backoff (g.toml): use a duration"),
        ("[routes.'gpt-4.1']\nbackoff = 1", "letters, digits"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_toml(load, toml, fix):
    assert fix in refusal(load, flags={"upstream": URL}, toml=toml)


def test_secrets_come_from_files(load):
    Path("key").write_text(f"\ufeff{SECRET}\r\n", encoding="utf-8")
    Path("clients").write_text("web:k1\r\nbatch:k2\r\n")
    config = load(
        variables({"upstream": URL, "api_key_file": "key", "client_keys_file": "clients"}),
        dotenv="GATEWAY_API_KEY=beaten",
        toml="[routes.a]\napi-key-file = 'key'",
    )
    assert [route.api_key for route in config.routes.by_name.values()] == [SECRET, SECRET]
    assert config.process.client_keys == {b"k1": "web", b"k2": "batch"}
    assert SECRET not in repr(config) + repr(config.routes.default)


@pytest.mark.parametrize("name", ["api_key_file", "config"])
@pytest.mark.parametrize("path", ["missing", ".", "~no-such-user/key"])
def test_a_file_that_cannot_be_read(load, name, path):
    assert f"GATEWAY_{name.upper()} (environment): cannot read" in refusal(load, variables({name: path}))


def test_an_empty_secret_file_does_not_leave_the_gateway_open(load):
    Path("clients").write_text("\n")
    assert "is empty" in refusal(load, variables({"upstream": URL, "client_keys_file": "clients"}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"upstream": ""}, "gateway serve --upstream"),
        ({"api_key": SECRET, "api_key_file": "key"}, "remove one"),
        ({"fallbacks": "spair", "routes__spare__model": "m"}, "entry 1 names no other route; choose from: spare"),
        ({"routes__a__fallbacks": "a"}, "GATEWAY_ROUTES__A__FALLBACKS"),
        ({"routes__a__models": "m", "routes__b__models": "m"}, "both list m"),
        ({"upstream": "", "routes__a__model": "m"}, "set GATEWAY_ROUTES__A__UPSTREAM"),
        ({"upstream": "", "api_key": SECRET, "routes__a__upstream": URL}, "applies to no route"),
        ({"pool": "default"}, "GATEWAY_POOL (environment): entry 1"),
        ({"routes__a__pool": "a"}, "and no POOL"),
        ({"routes__a__pool": ","}, "and no POOL"),
        ({"routes__a__pool": "default,b"}, "entry 2"),
        ({"routes__a__pool": "default,b", "routes__b__pool": "default"}, "and no POOL; choose from: default"),
        ({"routes__a__pool": "default", "routes__a__api_key": SECRET}, "applies to no route"),
        ({"clients": "web"}, "none are defined"),
        ({"client_keys": f"web:{SECRET}", "routes__a__clients": SECRET}, "in CLIENT_KEYS; choose from: web"),
        ({"client_keys": "k1,k2", "clients": "client-2"}, "names no name:key"),
        ({"admin_listen": "8080"}, "GATEWAY_ADMIN_LISTEN"),
        *[({f"routes__{name}__model": "m"}, "endpoint's name") for name in ("v1", "v1beta", "chat", "metrics")],
    ],
)
def test_settings_that_do_not_fit_together(settings, words):
    assert words in refusal(config_of, **{"upstream": URL, **settings})


@pytest.mark.parametrize(
    "way_in",
    [
        {"upstream": URL, "routes__far__models": "m*"},
        {"upstream": URL, "fallbacks": "far"},
        {"routes__far__models": "m*"},
        {"upstream": URL, "pool": "far"},
        {"pool": "far,near", "routes__near__upstream": URL, "routes__near__api_key": "none"},
        {"upstream": URL, "fallbacks": "spread", "routes__spread__pool": "far"},
        {"upstream": URL, "routes__spread__models": "m*", "routes__spread__pool": "far"},
        {"routes__near__upstream": URL, "routes__near__fallbacks": "far"},
        # A request addressed to the default route reaches `far` by way of a route on far's own origin.
        {"upstream": URL, "routes__via__upstream": OTHER_URL, "routes__via__api_key": "none"}
        | {"routes__via__models": "m*", "routes__via__fallbacks": "far"},
    ],
)
def test_a_route_that_clients_did_not_address_must_say_which_key_it_gets(way_in):
    settings = {"routes__far__upstream": OTHER_URL, **way_in}
    assert refusal(config_of, **settings).startswith("GATEWAY_ROUTES__FAR__API_KEY is needed")
    for key in ("none", "client", SECRET):
        assert config_of(**settings, routes__far__api_key=key).routes.by_name["far"].api_key == key


def test_the_same_origin_needs_no_key_however_it_is_spelt():
    routes = config_of(
        upstream="http://localhost/v1", fallbacks="a", routes__a__upstream="HTTP://LocalHost:80/b"
    ).routes
    assert routes.by_name["a"].upstream.origin == routes.default.upstream.origin


@pytest.mark.parametrize("listen", ["0.0.0.0:8080", "[::]:8080", "192.0.2.1:8080"])
@pytest.mark.parametrize(
    "held",
    [
        {"api_key": SECRET},
        {"routes__a__api_key": SECRET},
        {"headers": f"Authorization=Bearer {SECRET}"},
        {"headers": f"apikey={SECRET}"},
        {"headers": f"Helicone-Auth=Bearer {SECRET}"},
        {"headers": f"CF-Access-Client-Secret={SECRET}"},
        {"headers": f"Cf-Access-Jwt-Assertion={SECRET}"},
        {"upstream": f"{URL}?key={SECRET}"},
        {"upstream": f"{URL}?Sig={SECRET}"},
    ],
)
def test_an_open_gateway_may_not_hold_a_key(held, listen):
    settings = {"upstream": URL, "listen": listen, **held}
    assert "GATEWAY_ALLOW_ANONYMOUS=true" in refusal(config_of, **settings)
    for remedy in ({"client_keys": "k"}, {"allow_anonymous": "true"}, {"listen": "[::1]:1"}, {"listen": "localhost:1"}):
        assert config_of(**settings | remedy).holds_credential


@pytest.mark.parametrize(
    "settings", [{"api_key": "none"}, {"api_key": "client"}, {"headers": "X-Title=a"}, {"upstream": f"{URL}?v=1"}]
)
def test_an_open_gateway_without_a_key_starts(settings):
    assert not config_of(**{"upstream": URL, "listen": "0.0.0.0:8080", **settings}).holds_credential


@pytest.mark.parametrize(
    ("heading", "model"), [("Route settings", RouteSettings), ("Process settings", ProcessSettings)]
)
def test_the_reference_lists_every_setting_with_its_default(heading, model):
    section = REFERENCE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    documented = dict(re.findall(r"(?m)^\| `([A-Z_]+)` \| `?(.*?)`? \|", section))
    config = config_of(upstream=URL)
    defaults = config.process if model is ProcessSettings else config.routes.default
    shown = {name.upper(): show_setting(defaults, name) for name in model.model_fields}
    assert documented == shown | ({"UPSTREAM": "none"} if "UPSTREAM" in shown else {})


def test_the_references_two_examples_are_one_configuration(load):
    dotenv, toml = (re.search(rf"(?s)```{kind}\n(.*?)```", REFERENCE)[1] for kind in ("dotenv", "toml"))
    Path("anthropic.key").write_text(SECRET)
    assert load(dotenv=dotenv).routes.by_name == load(toml=toml).routes.by_name
