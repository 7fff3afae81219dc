package Regent::Server::Dialect::MySQL;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Server::Dialect';

sub flavor        ($self) { return 'mysql' }
sub status_schema ($self) { return 'performance_schema' }
sub channels_sql  ($self) { return 'SHOW ' . $self->_replica . ' STATUS' }
sub binlog_sql    ($self) { return $self->release >= 80_200 ? 'SHOW BINARY LOG STATUS' : 'SHOW MASTER STATUS' }
sub replicas_sql  ($self) { return $self->_has_new_words    ? 'SHOW REPLICAS'          : 'SHOW SLAVE HOSTS' }
sub can_persist   ($self) { return $self->release >= 80_000 }

sub option_name ($self, $name) {
    my $source = $self->_has_new_words ? 'SOURCE' : 'MASTER';
    return $name eq 'GET_PUBLIC_KEY' ? "GET_${source}_PUBLIC_KEY" : "${source}_$name";
}

sub progress_sql ($self) {
    return
        'SELECT @@global.read_only AS read_only, @@global.super_read_only AS sealed, @@global.gtid_executed AS gtids';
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
          'SELECT channel_name AS name, heartbeat_interval AS period, count_received_heartbeats AS heartbeats'
        . $age
        . ' FROM performance_schema.replication_connection_configuration'
        . ' JOIN performance_schema.replication_connection_status USING (channel_name)';
}

sub threads_sql ($self, $verb, $channel, $thread = '') {
    return ("$verb " . $self->_replica . " $thread FOR CHANNEL ?", $channel->{name});
}

sub forget_sql ($self, $channel) { return ('RESET ' . $self->_replica . ' ALL FOR CHANNEL ?', $channel->{name}) }

sub change_sql ($self, $channel, $by_gtid, @settings) {
    my ($clauses, @values) = $self->assignments(@settings, defined $by_gtid ? (AUTO_POSITION => $by_gtid ? 1 : 0) : ());
    my $verb = $self->_has_new_words ? 'CHANGE REPLICATION SOURCE' : 'CHANGE MASTER';
    return ("$verb TO $clauses FOR CHANNEL ?", @values, $channel->{name});
}

sub keep_relay_log_sql  ($self, $channel) { return }
sub adopt_gtids_sql     ($self, $gtids)   { return }
sub seal_sql            ($self)           { return }
sub unseal_sql          ($self)           { return 'SET GLOBAL super_read_only = 0' }
sub seal_stops_applier  ($self)           { return 0 }
sub read_only_sql       ($self)           { return 'SET GLOBAL super_read_only = 1' }
sub open_sql            ($self)           { return 'SET GLOBAL read_only = 0' }
sub needs_lock_to_block ($self)           { return 0 }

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
