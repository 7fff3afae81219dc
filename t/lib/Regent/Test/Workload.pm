package Regent::Test::Workload;

use v5.26;
use warnings;
use experimental 'signatures';

# Tables of every column type and shape, and random transactions on them. Seed it with srand.

use List::Util qw(pairkeys shuffle);

use Class::Tiny 'database';

sub _pick (@choices) { return $choices[rand @choices] }

sub _hex ($length) {
    return q{x'} . unpack('H*', join '', map { chr _pick(0, 32, 39, 92, 255, rand 256) } 1 .. rand $length + 1) . q{'};
}

sub _text ($length) {
    my @letters = map { _pick('a', 'Z', q{'}, '\\', "\n", "\xc3\xa9", "\xf0\x9f\x90\x98", ' ') } 1 .. rand $length + 1;
    return q{_utf8mb4 x'} . unpack('H*', join '', @letters) . q{'};
}

sub _integer ($bits) {
    return sub { _pick(0, -1, -(1 << $bits - 1), (1 << $bits - 1) - 1, int(rand 100)) };
}

sub _moment ($year) {
    return sprintf q{'%d-%02d-%02d %02d:59:%09.6f'}, $year, 1 + rand 12, 1 + rand 28, rand 24, rand 59;
}

my @TYPES = (
    TINYINT           => _integer(8),
    SMALLINT          => _integer(16),
    MEDIUMINT         => _integer(24),
    INT               => _integer(32),
    BIGINT            => sub { _pick('-9223372036854775808', '9223372036854775807', int rand 1e9) },
    'BIGINT UNSIGNED' => sub { _pick('18446744073709551615', 0,                     int rand 1e9) },
    'DECIMAL(65,30)' => sub { _pick('', '-') . int(rand 1e15) . int(rand 1e15) . '.' . int(rand 1e15) . int rand 1e15 },
    'DECIMAL(5,2)'              => sub { sprintf '%.2f', rand(1800) - 900 },
    FLOAT                       => sub { sprintf '%.9e', (rand() - 0.5) * 10**(rand(60) - 30) },
    DOUBLE                      => sub { sprintf '%.17e', (rand() - 0.5) * 10**(rand(600) - 300) },
    'BIT(1)'                    => sub { int rand 2 },
    'BIT(41)'                   => sub { int rand 2**41 },
    DATE                        => sub { _pick(q{'0000-00-00'}, substr(_moment(1000 + rand 8999), 0, 11) . q{'}) },
    DATETIME                    => sub { _moment(1000 + rand 8999) },
    'DATETIME(3)'               => sub { _moment(1000 + rand 8999) },
    'TIMESTAMP(6)'              => sub { _moment(1971 + rand 66) },
    TIME                        => sub { _pick(q{'-838:59:59'}, q{'00:00:01'}) },
    'TIME(5)'                   => sub { sprintf q{'%s%d:00:%08.5f'}, _pick('', '-'), rand 800, rand 59 },
    YEAR                        => sub { _pick(0, 1901 + int rand 254) },
    'CHAR(3)'                   => sub { _text(3) },
    'CHAR(100)'                 => sub { _text(100) },
    'BINARY(4)'                 => sub { _hex(4) },
    'VARCHAR(10)'               => sub { _text(10) },
    'VARCHAR(300)'              => sub { _text(300) },
    'VARCHAR(9) CHARSET latin1' => sub { 'CONVERT(' . _hex(9) . ' USING latin1)' },
    'VARCHAR(9) CHARSET utf16'  => sub { 'CONVERT(' . _text(9) . ' USING utf16)' },
    'VARBINARY(20)'             => sub { _hex(20) },
    TINYBLOB                    => sub { _hex(255) },
    TEXT                        => sub { _text(500) },
    MEDIUMBLOB                  => sub { _hex(100) },
    LONGBLOB                    => sub { 'REPEAT(' . _hex(50) . ', ' . _pick(1, 1, 1, 4000) . ')' },
    q{ENUM('a','b','c')}        => sub { int rand 4 },
    q{SET('a','b','c','d')}     => sub { int rand 16 },
    JSON     => sub { 'JSON_OBJECT(' . q{'k', } . _text(9) . q{, 'n', JSON_ARRAY(1.5, } . int(rand 1e9) . '))' },
    GEOMETRY => sub { sprintf q{ST_GeomFromText('LINESTRING(0 0, %.9f 1)')}, rand },
);

sub types ($self) {
    my $software = $self->database->software;
    return (
        @TYPES,
        $software->is_mariadb
        ? (
            INET6                     => sub { sprintf q{'2001:db8::%x'}, rand 65_535 },
            'VARCHAR(999) COMPRESSED' => sub { _text(900) },
            'BLOB COMPRESSED'         => sub { _hex(900) },
            )
        : $software->name =~ /\A9/ ? ('VECTOR(2)' => sub { sprintf q{STRING_TO_VECTOR('[%f, 1]')}, rand })
        :                            ()
    );
}

sub create_tables ($self) {
    my @types    = pairkeys $self->types;
    my $columns  = join ', ', map { "c$_ $types[$_] NULL" } 0 .. $#types;
    my $software = $self->database->software;
    return $self->database->sql(
        q{SET sql_mode = '', NAMES utf8mb4},
        map({ "CREATE TABLE app.$_" . (/PARTITION/ ? '' : ' CHARSET utf8mb4') } "keyed (id INT PRIMARY KEY, $columns)",
            "keyless (id INT, $columns)",
            'twins (id INT, n INT)',
            'chain (id INT PRIMARY KEY AUTO_INCREMENT, n INT UNIQUE, at TIMESTAMP(6) DEFAULT NOW(6) ON UPDATE NOW(6))',
            'derived (id INT PRIMARY KEY, n INT, body TEXT, doubled INT AS (2 * n) VIRTUAL, tripled INT AS (3 * n) STORED,'
                . ' loud TEXT AS (UPPER(body)) VIRTUAL, KEY (doubled)'
                . ($software->is_modern  ? ', hidden INT INVISIBLE, KEY ((n + 1))'     : '')
                . ($software->is_mariadb ? ', hidden INT INVISIBLE, UNIQUE (body, id)' : '') . ')',
            'audit (id INT PRIMARY KEY AUTO_INCREMENT, what INT)',
            'split (id INT, n INT, KEY (n)) PARTITION BY HASH (id) PARTITIONS 3',
            'parent (id INT PRIMARY KEY, n INT)',
            'child (id INT PRIMARY KEY, n INT, FOREIGN KEY (id) REFERENCES app.parent (id))'),
        map { "CREATE TRIGGER app.on_$_ AFTER $_ ON app.derived FOR EACH ROW INSERT INTO app.audit (what) VALUES (1)" }
            qw(insert update delete)
    );
}

sub _statement ($self) {
    my @types = $self->types;
    my $value = sub ($number) { rand() < 0.15 ? 'NULL' : $types[2 * $number + 1]->() };
    my ($id, $n) = map { int rand 12 } 1, 2;
    my @numbers = 0 .. @types / 2 - 1;
    my $wide    = _pick(qw(keyed keyless));
    my $narrow  = _pick(qw(twins chain derived split parent child));
    my $some    = _pick("id = $id", "id % 3 = $id % 3");
    my $changes = join ', ', map { "c$_ = " . $value->($_) } (shuffle @numbers)[0 .. 5];
    return _pick(
        ("REPLACE INTO app.$wide VALUES ($id, " . join(', ', map { $value->($_) } @numbers) . ')') x 3,
        ("UPDATE app.$wide SET $changes WHERE $some") x 2,
        "DELETE FROM app.$wide WHERE id = $id",
        ("INSERT IGNORE INTO app.$narrow (id, n) VALUES ($id, $n), ($id + 1, $n + 1), ($id, $n)") x 4,
        "UPDATE IGNORE app.$narrow SET n = n + 1 ORDER BY n DESC",
        "UPDATE IGNORE app.$narrow SET id = id + 1 WHERE $some ORDER BY id DESC",
        "DELETE IGNORE FROM app.$narrow WHERE $some LIMIT 2",
        'UPDATE app.derived SET body = ' . _text(20) . " WHERE $some",
        'SAVEPOINT here',
    );
}

sub run ($self, $count) {
    my $dbh = $self->database->sql(q{SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO', NAMES utf8mb4})->dbh;
    for (1 .. $count) {
        $dbh->do($_) for 'BEGIN', map({ $self->_statement } 0 .. rand 4), 'COMMIT';
    }
    return $self;
}

# Every byte of every row. CHECKSUM TABLE is not stable for JSON and generated columns.
sub contents ($self, $database = $self->database) {
    my %contents;
    for my $table ($database->column('SHOW TABLES FROM app')) {
        my @columns =
            map { $_->{Type} eq 'float' ? "HEX(CONCAT($_->{Field} + 0e0))" : "HEX(CAST($_->{Field} AS BINARY))" }
            $database->rows("SHOW COLUMNS FROM app.$table");
        my $row = 'SHA2(CONCAT_WS(",", ' . join(', ', map { "IFNULL($_, '-')" } @columns) . '), 256)';
        $contents{$table} = [sort $database->column("SELECT $row FROM app.$table")];
    }
    return \%contents;
}

1;
