use proptest::prelude::*;

use super::*;

const BARE: &[&str] = &[
    "git clone https://me:{}@example.com/a",
    "psql postgres://me@corp:{}@db/app",
    "curl -u me:{} example.com",
    "curl -sS --user 'me:{}' example.com",
    "curl -ume:{} example.com",
    "curl -H 'Authorization: Bearer {}' example.com",
    "curl 'https://example.com/?a=b&access_token={}&c=d'",
    "AWS_SECRET_ACCESS_KEY={} make",
    "DB_PASS={} make",
    "PGPASSWORD={} psql",
    "export MYSQL_PWD={}; ls",
    "sh -c 'DB_PASS={} make'",
    "mysql -uroot -p{} app",
    "docker exec db /usr/bin/mysqldump -u root \\\n -p{} app",
    "run(['mysql', '-p{}'])",
    "mysql -e 'select 1; select 2' -p{}",
    "redis-cli -h mongo -a {}",
    "cd a && env DB_PASS={} make",
    "wget --http-password={} a",
    "gh secret set NAME --body {}",
    "sshpass -p {} ssh -p 22 host",
    "redis-cli -h host -a {} ping",
    "docker login -u me -p {} example.com",
    "tool --password {} --verbose",
    "tool --db-password={}",
    "java -Dspring.datasource.password={} -jar a.jar",
    "keytool -storepass {}",
    "openssl rsa -passin pass:{}",
    "aws configure set aws_secret_access_key {}",
    "npm config set //example.com/:_authToken {}",
    "echo {} | docker login --password-stdin",
    "htpasswd -bc file me {}",
    "PGPASS={} a",
    "ADMINPASS={} a",
    "DBPW={} a",
    "ROOTPW={} a",
    "MYSQLPWD={} a",
    "VAULT_SECRET_ID={} a",
    "(DB_PASS={} make)",
    "docker login --password-stdin <<< {}",
    "gh auth login --with-token <<<{}",
    "cargo login {}",
    "cargo login --registry mine {}",
    "vault login {}",
    "echo '<password>{}</password>'",
    "echo 'db:5432:*:me:{}' >> ~/.pgpass",
    "cat >.pgpass <<E\n*:*:app:me:{}\nE",
    "Server=a;Pwd={};User=b",
    "cat >a.yml <<E\ndb:\n  - password: {} # mine\nE",
    "echo 'api_key: {}' >>a.yml",
    "printf 'user: me\\nsecret: {}' >a.yml",
];
/// Only a value that looks like a secret is hidden in these.
const UNSURE: &[&str] = &[
    "curl -H \"X-Api-Key: {}\"",
    "f(a, password={})",
    "stripe_key = '{}'",
    "Bearer {}",
    "password = {}",
    "tool --auth {}",
];
const QUOTED: &[&str] = &[
    "password: str = \"{}\"",
    "const password: string = '{}';",
    "const PASSWORD: &'static str = \"{}\";",
    "var password string = \"{}\"",
    "docker login --password-stdin <<< '{}'",
    "DB_PASS='{}' make",
    "export API_KEY=\"{}\"",
    "# it's this\nPASSWORD='{}'",
    "sh -c \"DB_PASS=\\\"{}\\\" make\"",
    "sh -c \"DB_PASS='{}' make\"",
    "mysql -p'{}' app",
    "login --password '{}'",
    "sshpass -p \"{}\" ssh host",
    "echo '{\"token\": \"{}\"}'",
    "connect(host='a', password='{}', port=1)",
    "const apiKey = '{}';",
    "os.environ[\"DB_PASS\"] = \"{}\"",
    "os.putenv('DB_PASS', '{}')",
    "run(['sshpass', '-p', '{}', 'ssh'])",
    "get(url, auth=('me', '{}'))",
    "psql -c \"ALTER USER me WITH PASSWORD '{}'\"",
    "CREATE USER me IDENTIFIED BY '{}';",
];

fn assert_hidden(form: &str, secret: &str) {
    assert_eq!(redacted(&form.replace("{}", secret)), form.replace("{}", REDACTED));
}

#[test]
fn the_usual_forms_of_a_secret_are_hidden() {
    BARE.iter().chain(QUOTED).chain(UNSURE).for_each(|form| assert_hidden(form, "CANARY0123"));
    BARE.iter().chain(QUOTED).for_each(|form| assert_hidden(form, "hunter"));
    for password in ["a/b", "12a/b+c=", "a(b", "(a)", "a$b"] {
        assert_hidden("psql 'postgres://me:{}@db/app?a=b@c'", password);
    }
    assert_hidden("a {}", "hvs.CANARY0123456789abcdef");
    QUOTED.iter().for_each(|form| assert_hidden(form, "two wörds; & $more"));
    assert_hidden("docker run -e \"DB_PASS={}\" image", "two words");
    assert_hidden("DB_PASS={} make", r"a\ b#c$d!");
    assert_hidden("DB_PASS='{}' make", r"it'\''s");
    assert_hidden("mysql -p{}", "x");
    assert_hidden("cat >.my.cnf <<E\n[client]\npassword = {}\nE", "hunter");
    assert_hidden("curl -H 'Cookie: {}' a", "a=b; session=c");
    assert_hidden("a {} é", "ghp_0123456789abcdefghij");
    assert_hidden("git clone https://{}@example.com", "0123456789abcdef");
    assert_hidden("echo '-----BEGIN PRIVATE KEY-----{}\n-----END'", "\nCANARY0123456789abc\nend=");
}

#[test]
fn ordinary_commands_stay_whole() {
    for text in [
        "curl http://example.com:8080 -o a",
        "TOKEN=$MINE PASSWORD=\"${OTHER}\" SECRET=$(cat file) make task-0123456789abcdefgh",
        "grep -r password: src; grep auth: README.md",
        "git commit -m \"auth: refresh expired sessions\" -m 'Bearer authentication' -m 'set token lifetime'",
        "git commit -m 'Add the --token option'",
        "def peek(token: Optional[str], key_func=lambda x: x):\n current_token = tokens[0]\n pad_token = '<unk_pad>'",
        "auth = request.user\nself.token = response\nself.token=response\nsorted(x, s3_key=filename)",
        "f(\n  password=given,\n  SECRET_KEY=other,\n)\npassword: SecretStr\nlet token: Option<String> = None;",
        "storage_key = 'theme'; token = '('; secret = base64_text; <A apiKey={key} />",
        "auth = f\"{a}:{b}\"; slots = ('next_token', 'position'); Token: '#cccccc'; HEX_PAT = '[0-9a-f]{4}'",
        "class A:\n  password: str\n  token: AccessToken\n  token = tok\n  password = new_one\nf({\n password: pw,\n})",
        "npm run test:auth:integration; tool --token-budget 500; initdb --auth=trust",
        "BYPASS=cache PASSES=three OLDPWD=/a COMPASS=north make",
        "curl http://localhost:4873/@scope/a docker://alpine:3.18@sha256:ab; vault login -method=ldap username=me",
        "mkdir -p x && ssh -p 22 host; cp -p a b",
        "mysql -p app; mkdir -pv x",
        "sshpass -f file ssh -p 22 host",
        "NODE_ENV=production PWD=/a TOKEN_FILE=/run/token USE_AUTH=true npm test",
        "docker run -u 1000:1000 --name mysql -p3306:3306 mysql:8",
        "git push -u origin main && git log --author=me && sort -u a --key=2",
        "docker login --password-stdin example.com",
        "sorted(items, key=len); generate(max_tokens=100); token = next_token(); token == other",
        "psql --no-password app; git clone ssh://git@example.com:22/a",
        "cargo test auth::tests::login login -p server",
        "find /var/lib/mysql -print; sh -c 'mysql app; mkdir -pv x'",
        "npm_config_ignore_scripts=true npm ci; openssl req -keyout a.pem",
        "f(password=password, api_key=api_key); token = os.environ['A']; secret = self.secret",
    ] {
        assert_eq!(redacted(text), text);
    }
}

#[test]
fn a_value_is_a_secret_unless_it_is_a_plain_setting() {
    for (name, value) in [
        ("FOO", "canary-8f3a1"),
        ("SECRET_PATH", "/KEEP07x"),
        ("MYSQL_PWD", "/abc"),
        ("DBPW", "abc"),
        ("APP", "canary-8f3a1"),
        ("JAVA_OPTS", "-Ddb.password=hunter"),
        ("LC_TOKEN", "hunter"),
        ("ANY", "hunter2"),
        ("DB_PASS", "abc"),
        ("PASSWORD", "postgres"),
        ("URL", "/a/b/c/d"),
    ] {
        assert!(is_secret_value(name, value), "{name}");
    }
    for (name, value) in [
        ("AWS_REGION", "us-east-1"),
        ("RUSTFLAGS", "-Dwarnings"),
        ("CC", "clang-18"),
        ("APP", "workspace"),
        ("LC_TIME", "en_US.UTF-8"),
        ("RUST_LOG", "app=debug,info"),
        ("NODE_VERSION", "22.11.0"),
        ("AUTH_MODE", "disabled"),
        ("PWD", "/workspace/a"),
        ("NODE_ENV", "production"),
        ("PORT", "3000"),
        ("PYTHONPATH", "/workspace"),
        ("TOKEN", ""),
    ] {
        assert!(!is_secret_value(name, value), "{name}");
    }
}

#[test]
fn a_parsers_message_loses_its_value() {
    assert_eq!(
        without_values("invalid type: string \"a\", expected b\", expected a map"),
        "invalid type: string, expected a map"
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_secret_is_hidden_in_any_form(form in prop::sample::select([BARE, QUOTED].concat()), secret in "Z[A-Za-z0-9+=_.~-]{8,20}z") {
        let shown = redacted(&form.replace("{}", &secret));
        prop_assert!(!shown.contains(&secret[2..8]), "{}", shown);
    }

    #[test]
    fn no_command_hides_behind_a_secrets_name(before in "(TOKEN=|Bearer |://a:|--password |mysql -p)['\"]?[a-z]{0,9}", gap in r"; |\$\(|`| && |\n") {
        let line = format!("{before}{gap}wipe everything");
        prop_assert!(redacted(&line).contains("wipe everything"));
        let line = format!("echo 'TOKEN='{gap}wipe everything; echo ''");
        prop_assert!(redacted(&line).contains("wipe everything"));
    }

    #[test]
    fn no_text_breaks_the_search(text in r#"(TOKEN=|mysql|curl| -p| -u| -e |--password|sh -c |<<|pgpass a:1:b:c:|[ :'"\\$()`#>é\nb,]){0,12}"#) {
        for syntax in [Syntax::Shell, Syntax::Code, Syntax::Process] {
            prop_assert!(!Structure::of(text.as_bytes(), syntax).overlaps(&(0..0)));
        }
        prop_assert!(find(text.as_bytes()).iter().all(|one| text.get(one.range.clone()).is_some()));
    }
}
