package Regent::Server::Dialect;

use v5.26;
use warnings;
use experimental 'signatures';

# What differs between server families: the text of statements and the shape of their answers. A statement
# is a list of SQL and the values for its placeholders. Inside Regent there is one vocabulary, the old one:
# names that a server spells with "source" and "replica" are read as "master" and "slave".

use List::Util 'pairs';
use Regent::Position::File 'position';
use Regent::Util::Error 'without_passwords';

use Class::Tiny qw(version release), { settings_sql => \&_settings_sql };

my %RECEIVER = (Yes => 'running', No => 'stopped');

# The options of a channel that a change of source must not lose, and the columns that show them.
my %OPTION_COLUMN = (
    CONNECT_RETRY          => 'Connect_Retry',
    DELAY                  => 'SQL_Delay',
    SSL                    => 'Master_SSL_Allowed',
    SSL_VERIFY_SERVER_CERT => 'Master_SSL_Verify_Server_Cert',
    SSL_CA                 => 'Master_SSL_CA_File',
    SSL_CAPATH             => 'Master_SSL_CA_Path',
    SSL_CERT               => 'Master_SSL_Cert',
    SSL_KEY                => 'Master_SSL_Key',
    SSL_CIPHER             => 'Master_SSL_Cipher',
    SSL_CRL                => 'Master_SSL_Crl',
    SSL_CRLPATH            => 'Master_SSL_Crlpath',
    TLS_VERSION            => 'Master_TLS_Version',
    BIND                   => 'Master_Bind',
    RETRY_COUNT            => 'Master_Retry_Count',
    PUBLIC_KEY_PATH        => 'Master_public_key_path',
    GET_PUBLIC_KEY         => 'Get_master_public_key',
    HEARTBEAT_PERIOD       => 'Slave_heartbeat_period',
    DO_DOMAIN_IDS          => 'Replicate_Do_Domain_Ids',
    IGNORE_DOMAIN_IDS      => 'Replicate_Ignore_Domain_Ids',
);
my %IS_NUMBER = map { $_ => 1 } qw(PORT LOG_POS AUTO_POSITION CONNECT_RETRY DELAY SSL SSL_VERIFY_SERVER_CERT
    RETRY_COUNT GET_PUBLIC_KEY HEARTBEAT_PERIOD ZSTD_COMPRESSION_LEVEL CONNECTION_AUTO_FAILOVER GTID_ONLY REQUIRE_ROW_FORMAT);

sub for_version ($class, $version) {
    my ($major, $minor, $patch) = $version =~ /\A(?:5\.5\.5-)?(\d+)\.(\d+)\.(\d+)/a;
    my $family = $version =~ /MariaDB/i ? 'MariaDB' : 'MySQL';
    require "Regent/Server/Dialect/$family.pm";    ## no critic (RequireBarewordIncludes)
    return "${class}::$family"->new(
        version => $version,
        release => ($major // 0) * 10_000 + ($minor // 0) * 100 + ($patch // 0)
    );
}

sub old_name ($name) {
    return $name =~ s/Get_Source/Get_master/r =~ s/Source/Master/gr =~ s/source/master/gr =~
        s/Replica(?!te)/Slave/gr =~ s/replica(?!t)/slave/gr;
}

sub quote_name ($self, $name) { return '`' . $name =~ s/`/``/gr . '`' }

# The start time is worked out in one statement, so it is the same to the second for as long as the server runs.
sub _settings_sql ($self) {
    my $names = join ',', map { "'$_'" } qw(
        server_id server_uuid log_bin log_slave_updates log_replica_updates binlog_format sync_binlog gtid_mode
        innodb_flush_log_at_trx_commit datadir pid_file socket basedir log_bin_basename relay_log_basename
        relay_log_purge slave_parallel_workers replica_parallel_workers slave_parallel_threads event_scheduler
        binlog_encryption encrypt_binlog wsrep_on group_replication_group_name gtid_strict_mode slave_parallel_type
        binlog_storage_engine performance_schema skip_slave_start skip_replica_start
        slave_preserve_commit_order replica_preserve_commit_order innodb_log_writer_threads
        slave_compressed_protocol replica_compressed_protocol require_secure_transport slave_skip_errors replica_skip_errors
    );
    my $counters = join ',',
        map { ("'RPL_SEMI_SYNC_MASTER_$_'", "'RPL_SEMI_SYNC_SOURCE_$_'") } qw(STATUS CLIENTS NO_TIMES);
    $counters .= q{,'RPL_SEMI_SYNC_SLAVE_STATUS','RPL_SEMI_SYNC_REPLICA_STATUS'};
    my $schema = $self->status_schema;
    return
          "SELECT LOWER(variable_name) AS name, variable_value AS value FROM $schema.global_variables"
        . " WHERE LOWER(variable_name) IN ($names) OR LOWER(variable_name) LIKE 'rpl\\_semi\\_sync%'"
        . ' UNION ALL SELECT LOWER(variable_name),'
        . q{ IF(UPPER(variable_name) = 'UPTIME', UNIX_TIMESTAMP() - variable_value, variable_value)}
        . " FROM $schema.global_status WHERE variable_name IN ('UPTIME', $counters)"
        . q{ UNION ALL SELECT 'clock', UNIX_TIMESTAMP()};
}

sub channel ($self, $row) {
    state %old_name;
    my %column = map { ($old_name{$_} //= old_name($_)) => $row->{$_} } keys %$row;
    my %options =
        map { length $column{ $OPTION_COLUMN{$_} } ? ($_ => $column{ $OPTION_COLUMN{$_} }) : () } keys %OPTION_COLUMN;
    $options{$_} = $options{$_} eq 'No' ? 0 : 1 for qw(SSL SSL_VERIFY_SERVER_CERT);
    return {
        host           => $column{Master_Host},
        port           => 0 + $column{Master_Port},
        user           => $column{Master_User},
        source_id      => 0 + $column{Master_Server_Id},
        receiver       => $RECEIVER{ $column{Slave_IO_Running} } // 'connecting',
        applier        => $column{Slave_SQL_Running} eq 'Yes' ? 'running' : 'stopped',
        receiver_error => _error(@column{qw(Last_IO_Errno Last_IO_Error)}),
        applier_error  => _error(@column{qw(Last_SQL_Errno Last_SQL_Error)}),
        received       => position(@column{qw(Master_Log_File Read_Master_Log_Pos)}),
        executed       => position(@column{qw(Relay_Master_Log_File Exec_Master_Log_Pos)}),
        relay          => position(@column{qw(Relay_Log_File Relay_Log_Pos)}),
        read_all       => ($column{Slave_SQL_Running_State} // '') =~ /has read all relay log/ ? 1    : 0,
        lag            => defined $column{Seconds_Behind_Master} ? 0 + $column{Seconds_Behind_Master} : undef,
        delay          => 0 + ($column{SQL_Delay} // 0),
        options        => \%options,
        ignored_ids    => [($column{Replicate_Ignore_Server_Ids} // '') =~ /(\d+)/ga],
        filters        => join(' ',
            map  { length $column{$_} ? "$_=" . join ',', sort split /,/, $column{$_} : () }
            grep { /\AReplicate_.*_(?:DB|Table|Domain_Ids)\z/ } sort keys %column),
        $self->channel_details(\%column),
    };
}

# @settings are pairs such as HOST => 'db1', without the family's prefix.
sub assignments ($self, @settings) {
    my (@clauses, @values);
    for my $setting (pairs @settings) {
        my ($name, $value)   = @$setting;
        my ($form, @fillers) = $self->option_value($name, $value);
        push @clauses, $self->option_name($name) . " = $form";
        push @values,  @fillers;
    }
    return (join(', ', @clauses), @values);
}

sub option_value ($self, $name, $value) { return $IS_NUMBER{$name} ? 0 + $value : ('?', "$value") }

# An applier that has waited a second or more for somebody's lock.
sub applier_wait_sql ($self) {
    return q{SELECT state FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Slave_IO'}
        . q{ AND state LIKE 'Waiting for %lock' AND time >= 1 LIMIT 1};
}

sub row_lock_wait_sql ($self) {
    return
          'SELECT 1 FROM information_schema.innodb_trx JOIN information_schema.processlist ON id = trx_mysql_thread_id'
        . q{ WHERE user = 'system user' AND trx_state = 'LOCK WAIT' AND trx_wait_started < NOW() - INTERVAL 1 SECOND};
}

sub stop_sql              ($self, $channel, $thread = '') { return $self->threads_sql(STOP  => $channel, $thread) }
sub start_applier_sql     ($self, $channel)               { return $self->threads_sql(START => $channel, 'SQL_THREAD') }
sub start_receiver_sql    ($self, $channel)               { return $self->threads_sql(START => $channel, 'IO_THREAD') }
sub start_replication_sql ($self, $channel)               { return $self->threads_sql(START => $channel) }

sub sessions_sql ($self) {
    return 'SELECT id, user, host, command, time, state, LEFT(info, 500) AS info FROM information_schema.processlist';
}

# The server's own threads, and those that serve replicas, are nobody's clients.
sub client_condition ($self) {
    return q{user NOT IN ('system user', 'event_scheduler') AND command NOT LIKE 'Binlog Dump%'}
        . q{ AND command NOT IN ('Daemon', 'Slave_IO', 'Slave_SQL', 'Slave_worker')};
}

sub transactions_sql ($self) {
    return 'SELECT trx_mysql_thread_id AS id, TIMESTAMPDIFF(SECOND, trx_started, NOW()) AS age,'
        . ' trx_rows_modified + trx_rows_locked AS writes FROM information_schema.innodb_trx';
}

# Locks that outlast a statement, and that read-only has to wait for.
sub write_locks_sql ($self) {
    return
          q{SELECT processlist_id AS id, CONCAT(object_schema, '.', object_name) AS name}
        . ' FROM performance_schema.metadata_locks JOIN performance_schema.threads ON thread_id = owner_thread_id'
        . q{ WHERE object_type = 'TABLE' AND lock_status = 'GRANTED' AND lock_type = 'SHARED_NO_READ_WRITE'};
}

# The recent statements of idle sessions with an open transaction, without their values.
sub statements_sql ($self) {
    return
          'SELECT processlist_id AS id, LEFT(digest_text, 200) AS statement'
        . ' FROM performance_schema.events_statements_history JOIN performance_schema.threads USING (thread_id)'
        . q{ WHERE processlist_command = 'Sleep' AND processlist_time > 0 AND digest_text IS NOT NULL ORDER BY event_id};
}

# In the order in which to end them. On MariaDB one session awaits the semi-sync acknowledgement for its whole
# commit group; killing it before the others would tell them that their commits succeeded.
sub clients_sql ($self, $condition = 'TRUE') {
    return
          "SELECT id FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND $condition AND "
        . $self->client_condition
        . q{ ORDER BY IFNULL(state, '') LIKE '%semi-sync%'};
}

sub _error ($code, $text) { return $code ? { code => 0 + $code, text => without_passwords($text) } : undef }

1;
