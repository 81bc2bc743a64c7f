"""Credentials in the files, commands and tables that tools read. All of them are made up."""

import base64
import gzip
import io
import json
import textwrap
import zipfile
from urllib.parse import quote

import pytest

from harness.core.exchange import Chunk, FunctionReply, HttpReply
from harness.engine.secrets.ids import id_placeholder
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber

MIXED = "n4Tq8Wz1Hc6Ym3Rd"
HEX = "7c1e9a40b3d8f2566ae0c47d91b5f382"
TEXTS = [
    *(
        ("A=1\nDB_PASSWORD=§\nB=2", value)
        for value in ("PlumTreeLantern", "M@ple#77!x", "hunter2", "a_b_2031")
    ),
    ("export SMTP_PASS=§ # mail", "my-secret-password"),
    ("12:REDIS_PASSWORD=§", "PlumTreeLantern"),
    ("MAIL_PASSWORD=§\n", "qwrt zxcv plmk hjgf"),
    ("SECRET_KEY = '§'", "q(7#z@1!v&0^m)e-2+b=x_k"),
    ('JWT_SECRET="§"', "plum tree lantern"),
    ("MAILER_KEY=§", HEX),
    ("SHOP_TOKEN=§", "shop-2031-abc"),
    ("//registry.test/:_authToken=§", "PlumTreeLantern"),
    ("db:\n  user: ada\n  password: §\n", "windy-harbour-otter"),
    ("db:\n  password: §\n", "swordfish"),
    ("env:\n- name: DB_PASSWORD\n  value: §\n", "PlumTreeLantern"),
    ("    - POSTGRES_PASSWORD=§\n", "PlumTreeLantern"),
    ('[db]\npassword = "§"\n', "otter"),
    ("[client]\npassword = §\n", "PlumTreeLantern"),
    ("spring.datasource.password=§\n", "M@ple#77!x"),
    ("machine api.test login ada password §", "PlumTree"),
    ("machine api.test\n\tlogin ada\n\tpassword §\n", MIXED),
    ("localhost:5432:*:ada:§\n", "PlumTree"),
    ("<db><Password>§</Password></db>", "PlumTree"),
    ("<wsse:Password Type='text'><![CDATA[§]]></wsse:Password>", MIXED),
    ("<Credentials><SessionToken>§</SessionToken></Credentials>", MIXED),
    ('<add key="ApiKey" value="§" />', MIXED),
    ('<user name="ada" password="§"/>', "PlumTree"),
    ("Server=db;User Id=ada;Password=§;Encrypt=true", "Plum Tree!"),
    ("Driver={x};Uid=ada;Pwd=§", "PlumTree"),
    ("Endpoint=sb://a/;SharedAccessKeyName=b;SharedAccessKey=§", f"{MIXED}{MIXED}="),
    ("host=db user=ada password=§ dbname=shop", MIXED),
    ("jdbc:mysql://db/shop?user=ada&password=§&ssl=1", "PlumTree"),
    ("tool --api-key § run", MIXED),
    ("tool --password='§' run", "Plum Tree"),
    ("tool --password=§ run", "PlumTreeLantern"),
    ("PGPASSWORD=§ psql shop", "PlumTree"),
    ("curl -s --user 'ada:§' https://api.test", "PlumTree"),
    ("mysql -u ada -p§ shop", "PlumTree"),
    ("sshpass -p § ssh host", "PlumTree"),
    ("docker login -u ada -p § registry.test", MIXED),
    ("redis-cli -h db -a § ping", MIXED),
    ("aws configure set aws_secret_access_key §", MIXED * 2),
    ("CREATE USER ada WITH PASSWORD '§';", "PlumTree"),
    ("ALTER USER ada IDENTIFIED BY '§';", "PlumTree"),
    ("id,password,note\n1,§,a b\n", "PlumTree"),
    (" name | api_key\n------+--------\n ada  | §\n", HEX),
    ("The new password for ada is §.", "Otter2031!x"),
    ("**API key:** `§`", MIXED),
    ("https://hooks.slack.com/services/T01/B01/§", MIXED),
    ("https://discord.com/api/webhooks/1234/§", MIXED * 3),
    ("https://a.webhook.office.com/webhookb2/a-1@b-2/IncomingWebhook/§/c-3", HEX),
    ("https://api.telegram.org/bot12345678:§/getMe", "AA" + MIXED * 2 + "a"),
    *(("Use § there", prefix + MIXED * 3) for prefix in ("hvs.", "dp.st.", "ntn_", "lin_api_", "dckr_pat_")),
    *(("Use § there", prefix + HEX) for prefix in ("shpat_", "dapi", "SK")),
    ("Use § there", f"SG.{MIXED}abcdef.{MIXED * 2}"),
]
DATA = [
    {"env": [{"name": "DB_PASSWORD", "value": "§"}]},
    [{"Value": "§", "Key": "api_key"}],
    {"Name": "/shop/db", "Type": "SecureString", "Value": "§"},
    {"SecretString": "§"},
    {"kind": "Secret", "data": {"anything": "§"}},
    {"columns": [{"name": "id"}, {"name": "password"}], "rows": [[1, "§"]]},
    [["user", "password"], ["ada", "§"]],
    {"argv": ["tool", "--token", "§"]},
]
INNOCENT = [
    "password = quote(kwargs.pop('password'))\nSECRET_KEY = 'AWS_SECRET_ACCESS_KEY'\n",
    "password = request.form['password']\ntoken = get_token()\napi_key = settings.API_KEY\n",
    "def login(password: str, token: Optional[str] = None):\n    password = new_password\n",
    "class User:\n    password: SecretStr\n    api_key: string;\n",
    "Client(\n    password=password,\n    API_KEY=api_key,\n)",
    'password = input("Password: ") + getpass("Again: ")',
    "DB_PASSWORD=${DB_PASSWORD}\nAPI_KEY=your-api-key-here\nTOKEN=<token>\nSECRET=\nSMTP_PASSWORD=changeme\n",
    "password: {{ vault_password }}\ntoken: ${{ secrets.TOKEN }}\nPOSTGRES_PASSWORD: postgres\n",
    "SSH_KEY=~/.ssh/id_rsa\nPROJECT_KEY=SHOP-2031\nSORT_KEY=created_at\nMAX_TOKENS=4096\nPWD=/home/ada\n",
    "Use the --password option, or --token to log in. The password is incorrect. The secret is patience.",
    '<label name="password">Enter your password</label> <key>CFBundleName</key>',
    "mysql -u ada -p shop; mkdir -p build/out; curl -u $USER:$PASSWORD https://api.test",
    "First, password, then more\nand so, onwards, we go\n",
    '{"password": "", "labels": ["password", "username"], "at": "12:3045:a:b"}',
    base64.b64encode(b"An ordinary file, with nothing to hide.").decode(),
]


def scrubber(**environment):
    return Scrubber(Redactor(environment), "/no/scratch-folder")


def http(body):
    return HttpReply(200, (), (Chunk(0, body),))


@pytest.mark.parametrize(("template", "secret"), TEXTS, ids=[template[:30] for template, _ in TEXTS])
def test_a_credential_in_text_is_redacted_and_nothing_else_is(template, secret):
    text, expected = template.replace("§", secret), template.replace("§", "__SECRET_1__")
    for wrap in (str, lambda text: json.dumps({"out": text}), lambda text: str({"out": text})):
        assert scrubber().json([wrap(text)]) == [wrap(expected)]
        assert scrubber().json([wrap(expected)]) == [wrap(expected)]
    assert secret.encode() not in scrubber().reply(http(text.encode())).body


def test_the_key_of_a_storage_account_is_redacted():
    key = f"{MIXED}+/{MIXED}=="
    redacted = scrubber().text(f"AccountName=a;AccountKey={key};EndpointSuffix=b")
    assert redacted == f"AccountName=a;AccountKey={id_placeholder(key)};EndpointSuffix=b"


@pytest.mark.parametrize("template", DATA, ids=range(len(DATA)))
def test_a_credential_in_data_is_redacted(template):
    value, expected = (
        json.loads(json.dumps(template, ensure_ascii=False).replace("§", new))
        for new in (MIXED, "__SECRET_1__")
    )
    for wrap in (lambda value: value, json.dumps, str):
        assert scrubber().json([wrap(value)]) == [wrap(expected)]
    assert MIXED.encode() not in scrubber().reply(http(json.dumps(value).encode())).body


@pytest.mark.parametrize("text", INNOCENT, ids=range(len(INNOCENT)))
def test_code_templates_and_prose_are_left_alone(text):
    assert scrubber().json([text, json.dumps(text)]) == [text, json.dumps(text)]


@pytest.mark.parametrize("name", ["Contents", "objects"])
def test_the_name_of_a_stored_object_is_no_secret(name):
    listing = {name: [{"Key": HEX}, {"key": MIXED}], "Key": HEX}
    assert scrubber().json(listing) is listing


@pytest.mark.parametrize("before", ["", "a", "ab", "long line " * 9])
@pytest.mark.parametrize("width", [60, 1000])
def test_a_known_key_inside_base64_is_redacted_and_restored(before, width):
    def encoded(key):
        text = base64.b64encode(f"{before} {key} end".encode()).decode()
        return {"content": "\n".join(textwrap.wrap(text, width)) + "\n"}

    stored = scrubber(SHOP_KEY=MIXED).reply(FunctionReply(encoded(MIXED)))
    assert base64.b64decode(stored.value["content"]).decode() == f"{before} __SECRET_SHOP_KEY__ end"
    served = scrubber(SHOP_KEY=HEX).restored(stored)
    assert base64.b64decode(served.value["content"]).decode() == f"{before} {HEX} end"


def test_a_request_matches_whichever_key_its_base64_holds():
    def sent(key, note):
        return scrubber(SHOP_KEY=key).json([base64.b64encode(f"{note} {key}".encode()).decode()])

    assert sent(MIXED, "pay 5") == sent(HEX, "pay 5") != sent(HEX, "pay 6")


def test_a_known_key_is_redacted_when_url_encoded():
    key = f"{MIXED}/+="
    assert scrubber(SHOP_KEY=key).text(f"go/{quote(key, safe='')}") == "go/__SECRET_SHOP_KEY__"


def test_archives_are_redacted_inside():
    content, packed = f"DB_PASSWORD={MIXED}\n".encode(), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/.env.gz", gzip.compress(content))
    stored = scrubber().reply(http(packed.getvalue()))
    for reply, start in (
        (stored, b"DB_PASSWORD=__SECRET_1"),
        (scrubber().restored(stored), b"DB_PASSWORD=c3Rh"),
    ):
        assert gzip.decompress(zipfile.ZipFile(io.BytesIO(reply.body)).read("a/.env.gz")).startswith(start)
    assert MIXED.encode() not in gzip.decompress(Redactor({}).binary(gzip.compress(content)))


@pytest.mark.parametrize("streamed", [False, True])
def test_logprobs_do_not_spell_a_secret(streamed):
    words = ["Use ", *textwrap.wrap(MIXED, 4), " now"]

    def document(words):
        entries = [{"token": word, "bytes": list(word.encode()), "logprob": -1} for word in words]
        entries = [entry | {"top_logprobs": [entry]} for entry in entries]
        return {"choices": [{"index": 0, "text": "".join(words), "logprobs": {"content": entries}}]}

    documents = [document([word]) for word in words] if streamed else [document(words)]
    body = "".join(f"data: {json.dumps(item)}\n\n" if streamed else json.dumps(item) for item in documents)
    stored = scrubber(SHOP_KEY=MIXED).reply(http(body.encode())).body.decode()
    for written in (stored, json.dumps(scrubber(SHOP_KEY=MIXED).json(document(words)))):
        written = written.replace(", ", ",")
        assert not any(
            word in written or ",".join(map(str, word.encode())) in written for word in words[1:-1]
        )
        assert written.count('"Use "') >= 2


def test_account_ids_leave_a_reply_and_stay_comparable_in_a_request():
    headers = (("openai-organization", "otter-works"), ("anthropic-workspace-id", f"wrkspc_{MIXED}"))
    redactor = Redactor({})
    assert [value for _, value in redactor.reply(HttpReply(200, headers)).headers] == [
        "__SECRET_ACCOUNT__"
    ] * 2
    assert redactor.headers(headers) == headers
