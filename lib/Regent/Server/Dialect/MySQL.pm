package Regent::Server::Dialect::MySQL;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Server::Dialect';

# Options that SHOW REPLICA STATUS leaves out: the column in the performance schema, and its value when they are off.
my %HIDDEN_OPTION = (
    COMPRESSION_ALGORITHMS          => [COMPRESSION_ALGORITHM           => 'uncompressed'],
    ZSTD_COMPRESSION_LEVEL          => [ZSTD_COMPRESSION_LEVEL          => 3],
    TLS_CIPHERSUITES                => [TLS_CIPHERSUITES                => ''],
    NETWORK_NAMESPACE               => [NETWORK_NAMESPACE               => ''],
    CONNECTION_AUTO_FAILOVER        => [SOURCE_CONNECTION_AUTO_FAILOVER => 0],
    GTID_ONLY                       => [GTID_ONLY                       => 0],
    PRIVILEGE_CHECKS_USER           => [PRIVILEGE_CHECKS_USER           => ''],
    REQUIRE_ROW_FORMAT              => [REQUIRE_ROW_FORMAT              => 'NO'],
    REQUIRE_TABLE_PRIMARY_KEY_CHECK => [REQUIRE_TABLE_PRIMARY_KEY_CHECK => 'STREAM'],
);

sub flavor            ($self) { return 'mysql' }
sub status_schema     ($self) { return 'performance_schema' }
sub channels_sql      ($self) { return 'SHOW ' . $self->_replica . ' STATUS' }
sub binlog_sql        ($self) { return $self->release >= 80_200 ? 'SHOW BINARY LOG STATUS' : 'SHOW MASTER STATUS' }
sub replicas_sql      ($self) { return $self->_has_new_words    ? 'SHOW REPLICAS'          : 'SHOW SLAVE HOSTS' }
sub listing_privilege ($self) { return 'REPLICATION SLAVE' }
sub can_persist       ($self) { return $self->release >= 80_000 }

sub option_name ($self, $name) {
    return $name if $name =~ /\A(?:GTID_ONLY|NETWORK_NAMESPACE|PRIVILEGE_CHECKS_USER|REQUIRE_\w+)\z/;
    my $source = $self->_has_new_words || $name eq 'CONNECTION_AUTO_FAILOVER' ? 'SOURCE' : 'MASTER';
    return $name eq 'GET_PUBLIC_KEY' ? "GET_${source}_PUBLIC_KEY" : "${source}_$name";
}

sub option_value ($self, $name, $value) {
    return $value =~ s/\W//gr                                             if $name eq 'REQUIRE_TABLE_PRIMARY_KEY_CHECK';
    return ('?@?', map { s/\\(.)/$1/gr } $value =~ /\A'(.*)'\@'(.*)'\z/s) if $name eq 'PRIVILEGE_CHECKS_USER';
    return $self->SUPER::option_value($name, $value);
}

# What has to be off while the channel goes by file and position.
sub gtid_options ($self) { return (GTID_ONLY => 0, CONNECTION_AUTO_FAILOVER => 0) }

# Under LOCK INSTANCE FOR BACKUP the applier runs, but cannot be stopped.
sub obstacle_sql ($self) {
    return
          'SELECT ('
        . $self->applier_wait_sql
        . ') AS state, (SELECT MIN(processlist_id)'
        . ' FROM performance_schema.metadata_locks JOIN performance_schema.threads ON thread_id = owner_thread_id'
        . q{ WHERE object_type IN ('GLOBAL', 'BACKUP LOCK') AND lock_type = 'SHARED' AND lock_status = 'GRANTED') AS holder};
}

sub admit_clients_sql ($self) { return 'SET GLOBAL offline_mode = 0' }

sub progress_sql ($self) {
    return
          'SELECT @@global.read_only AS read_only, @@global.super_read_only AS sealed, @@global.gtid_executed AS gtids,'
        . ' @@global.gtid_purged AS purged, @@global.offline_mode AS offline';
}

sub channel_details ($self, $column) {
    return (
        name          => $column->{Channel_Name} // '',
        by_gtid       => $column->{Auto_Position} ? 'auto' : '',
        gtid_received => $column->{Retrieved_Gtid_Set},
        source_uuid   => $column->{Master_UUID} || undef,
    );
}

sub cover_gtids_sql ($self, $errant, $) {
    return map { ("SET gtid_next = '$_'", 'BEGIN', 'COMMIT') } $errant->members;
}

sub restore_session_sql ($self) { return q{SET gtid_next = 'AUTOMATIC'} }

sub channel_extras_sql ($self) {
    my $age =
        $self->release < 80_000
        ? ''
        : ', (SELECT COALESCE(MAX(TIMESTAMPDIFF(MICROSECOND, applying_transaction_original_commit_timestamp, NOW(6))), 0) / 1e6'
        . ' FROM performance_schema.replication_applier_status_by_worker AS worker'
        . q{ WHERE worker.channel_name = replication_connection_status.channel_name AND applying_transaction <> '') AS applying_for};
    return
          'SELECT link.*, applier.*, channel_name AS name, count_received_heartbeats AS heartbeats'
        . $age
        . ' FROM performance_schema.replication_connection_configuration AS link'
        . ' JOIN performance_schema.replication_applier_configuration AS applier USING (channel_name)'
        . ' JOIN performance_schema.replication_connection_status USING (channel_name)';
}

sub add_extras ($self, $channel, $extra) {
    @$channel{qw(heartbeats applying_for)} = @$extra{qw(heartbeats applying_for)};
    $channel->{assigns_gtids} = ($extra->{ASSIGN_GTIDS_TO_ANONYMOUS_TRANSACTIONS_TYPE} // 'OFF') ne 'OFF' ? 1 : 0;
    $channel->{options}{HEARTBEAT_PERIOD} = $extra->{HEARTBEAT_INTERVAL};
    for my $name (keys %HIDDEN_OPTION) {
        my ($column, $off) = $HIDDEN_OPTION{$name}->@*;
        my $value = $extra->{$column} // $off;
        $channel->{options}{$name} = $value eq 'YES' ? 1 : $value if $value ne $off;
    }
    return;
}

sub threads_sql ($self, $verb, $channel, $thread = '') {
    return ("$verb " . $self->_replica . " $thread FOR CHANNEL ?", $channel->{name});
}

sub forget_sql        ($self, $channel) { return ('RESET ' . $self->_replica . ' ALL FOR CHANNEL ?', $channel->{name}) }
sub reset_channel_sql ($self, $channel) { return ('RESET ' . $self->_replica . ' FOR CHANNEL ?',     $channel->{name}) }

sub change_sql ($self, $channel, $by_gtid, @settings) {
    my ($clauses, @values) = $self->assignments(@settings, defined $by_gtid ? (AUTO_POSITION => $by_gtid ? 1 : 0) : ());
    my $verb = $self->_has_new_words ? 'CHANGE REPLICATION SOURCE' : 'CHANGE MASTER';
    return ("$verb TO $clauses FOR CHANNEL ?", @values, $channel->{name});
}

sub reset_binlog_sql ($self) { return $self->release >= 80_200 ? 'RESET BINARY LOGS AND GTIDS' : 'RESET MASTER' }
sub set_gtids_sql    ($self, $gtids) { return ['SET GLOBAL gtid_purged = ?', $gtids] }

sub foreign_keys_table ($self) {
    return 'information_schema.innodb_' . ($self->release < 80_000 ? 'sys_' : '') . 'foreign';
}

sub semisync_plugin_sql ($self, $side) {
    my $name = $self->release >= 80_026 ? $side : Regent::Server::Dialect::old_name($side);
    return "INSTALL PLUGIN rpl_semi_sync_$name SONAME 'semisync_$name.so'";
}

sub keep_relay_log_sql ($self, $channel) { return }
sub adopt_gtids_sql    ($self, $gtids)   { return }
sub unseal_sql         ($self)           { return 'SET GLOBAL super_read_only = 0' }
sub seal_stops_applier ($self)           { return 0 }
sub close_sql          ($self)           { return 'SET GLOBAL super_read_only = 1' }

sub open_sql ($self) {
    return 'SET GLOBAL read_only = 0' . ($self->release < 50_720 ? '' : ', GLOBAL transaction_read_only = 0');
}
sub needs_lock_to_block ($self) { return 0 }

sub replication_threads_sql ($self, $channel) {
    my $of_channel = join ' UNION ',
        map { "SELECT thread_id FROM performance_schema.replication_$_ WHERE channel_name = ?" }
        qw(connection_status applier_status_by_coordinator applier_status_by_worker);
    return (
        q{SELECT processlist_id AS id, processlist_state AS state,}
            . q{ CASE WHEN name LIKE '%\_io' THEN 'receiver' WHEN name LIKE '%\_sql' THEN 'applier' ELSE 'worker' END AS kind}
            . " FROM performance_schema.threads JOIN ($of_channel) AS own USING (thread_id)",
        ($channel->{name}) x 3
    );
}

sub stored_password_sql ($self, $channel) {
    return ('SELECT User_password AS password FROM mysql.slave_master_info WHERE Channel_name = ?', $channel->{name});
}

sub has_read_only_levels ($self) { return 0 }

sub boot_read_only_sql ($self, $wanted) {
    return $wanted ? 'SET PERSIST_ONLY super_read_only = ON' : 'RESET PERSIST IF EXISTS super_read_only';
}

sub persisted_read_only_sql ($self) {
    return q{SELECT 1 FROM performance_schema.persisted_variables}
        . q{ WHERE variable_name IN ('read_only', 'super_read_only') AND variable_value = 'ON'};
}

sub _has_new_words ($self) { return $self->release >= 80_023 }
sub _replica       ($self) { return $self->_has_new_words ? 'REPLICA' : 'SLAVE' }

1;
