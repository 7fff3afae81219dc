package Regent::Test::ProxySQL::Tables;

use v5.26;
use warnings;
use experimental 'signatures';

# The admin port's SQLite database, and the copying between its three layers: disk, memory and runtime.

use DBI;

use Class::Tiny qw(runtime file);

my %COLUMNS = (
    mysql_servers => q{
        hostgroup_id        INT NOT NULL DEFAULT 0 CHECK (hostgroup_id >= 0),
        hostname            VARCHAR NOT NULL,
        port                INT NOT NULL DEFAULT 3306 CHECK (port BETWEEN 0 AND 65535),
        gtid_port           INT NOT NULL DEFAULT 0
                            CHECK (gtid_port = 0 OR gtid_port BETWEEN 1 AND 65535 AND gtid_port <> port),
        status              VARCHAR NOT NULL DEFAULT 'ONLINE'
                            CHECK (UPPER(status) IN ('ONLINE', 'SHUNNED', 'OFFLINE_SOFT', 'OFFLINE_HARD')),
        weight              INT NOT NULL DEFAULT 1 CHECK (weight BETWEEN 0 AND 10000000),
        compression         INT NOT NULL DEFAULT 0 CHECK (compression IN (0, 1)),
        max_connections     INT NOT NULL DEFAULT 1000 CHECK (max_connections >= 0),
        max_replication_lag INT NOT NULL DEFAULT 0 CHECK (max_replication_lag BETWEEN 0 AND 126144000),
        use_ssl             INT NOT NULL DEFAULT 0 CHECK (use_ssl IN (0, 1)),
        max_latency_ms      INT UNSIGNED NOT NULL DEFAULT 0 CHECK (max_latency_ms >= 0),
        comment             VARCHAR NOT NULL DEFAULT '',
        PRIMARY KEY (hostgroup_id, hostname, port)
    },
    mysql_replication_hostgroups => q{
        writer_hostgroup INT NOT NULL PRIMARY KEY CHECK (writer_hostgroup >= 0),
        reader_hostgroup INT NOT NULL UNIQUE CHECK (reader_hostgroup >= 0 AND reader_hostgroup <> writer_hostgroup),
        check_type       VARCHAR NOT NULL DEFAULT 'read_only' CHECK (LOWER(check_type) IN
            ('read_only', 'innodb_read_only', 'super_read_only',
             'read_only|innodb_read_only', 'read_only&innodb_read_only')),
        comment          VARCHAR NOT NULL DEFAULT ''
    },
    global_variables => 'variable_name VARCHAR NOT NULL PRIMARY KEY, variable_value VARCHAR NOT NULL',
);

my $POOL_COLUMNS = q{
    hostgroup INT, srv_host VARCHAR, srv_port INT, status VARCHAR, ConnUsed INT, ConnFree INT, ConnOK INT, ConnERR INT,
    MaxConnUsed INT, Queries INT, Queries_GTID_sync INT, Bytes_data_sent INT, Bytes_data_recv INT, Latency_us INT
};

my %TABLES = (servers => [qw(mysql_servers mysql_replication_hostgroups)], variables => ['global_variables']);

sub BUILD ($self, $) {
    my $dbh = $self->{dbh} =
        DBI->connect('dbi:SQLite::memory:', '', '',
        { HandleError => sub ($, $handle, @) { die $handle->errstr . "\n" } });
    $dbh->do('ATTACH ? AS disk', undef, $self->file);
    $dbh->do(q{ATTACH ':memory:' AS stats});
    $dbh->do("CREATE TABLE stats.stats_mysql_connection_pool ($POOL_COLUMNS)");
    for my $table (keys %COLUMNS) {
        $dbh->do("CREATE TABLE IF NOT EXISTS $_$table ($COLUMNS{$table})") for qw(main. main.runtime_ disk.);
    }
    for my $module (keys %TABLES) {
        $self->disk_to_memory($module);
        $self->memory_to_runtime($module);
    }
    return $self->runtime_to_memory('variables');
}

# The runtime and stats tables are filled for each statement that names them, so writing to them has no effect.
sub execute ($self, $sql) {
    $self->_dump($_, 'runtime_')
        for $sql =~ /runtime_mysql_/ ? 'servers' : (), $sql =~ /runtime_global_/ ? 'variables' : ();
    $self->_fill(stats_mysql_connection_pool => map { $_->statistics } $self->runtime->servers)
        if $sql =~ /stats_mysql_connection_pool/;
    my $statement = $self->{dbh}->prepare($sql);
    $statement->execute;
    return $statement;
}

sub disk_to_memory ($self, $module) { return $self->_copy($module, disk => 'main') }
sub memory_to_disk ($self, $module) { return $self->_copy($module, main => 'disk') }

sub memory_to_runtime ($self, $module) {
    my $load = "load_$module";
    return $self->runtime->$load(map { $self->_rows($_) } $TABLES{$module}->@*);
}

sub runtime_to_memory ($self, $module) {
    $self->_dump($module, '');
    return $module eq 'servers'
        && $self->{dbh}->do(q{UPDATE mysql_servers SET status = 'ONLINE' WHERE status = 'SHUNNED'});
}

sub _dump ($self, $module, $prefix) {
    my $runtime = $self->runtime;
    return $self->_fill("${prefix}global_variables", $runtime->variable_rows) if $module eq 'variables';
    $runtime->purge;
    $self->_fill("${prefix}mysql_servers", map { $_->row } $runtime->servers);
    return $self->_fill("${prefix}mysql_replication_hostgroups", $runtime->pairs->@*);
}

sub _copy ($self, $module, $from, $to) {
    for my $table ($TABLES{$module}->@*) {
        $self->{dbh}->do("DELETE FROM $to.$table") if $module eq 'servers';
        $self->{dbh}->do("REPLACE INTO $to.$table SELECT * FROM $from.$table");
    }
    return;
}

sub _rows ($self, $table) { return $self->{dbh}->selectall_arrayref("SELECT * FROM main.$table", { Slice => {} }) }

sub _fill ($self, $table, @rows) {
    $self->{dbh}->do("DELETE FROM $table");
    for my $row (@rows) {
        my ($names, $marks) = (join(',', keys %$row), join ',', ('?') x keys %$row);
        $self->{dbh}->do("INSERT INTO $table ($names) VALUES ($marks)", undef, values %$row);
    }
    return;
}

1;
