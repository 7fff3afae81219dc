package Regent::Server::Dialect::MariaDB;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Server::Dialect';

use Regent::Position 'gtids';

sub flavor            ($self)        { return 'mariadb' }
sub status_schema     ($self)        { return 'information_schema' }
sub channels_sql      ($self)        { return 'SHOW ALL SLAVES STATUS' }
sub binlog_sql        ($self)        { return 'SHOW MASTER STATUS' }
sub replicas_sql      ($self)        { return 'SHOW SLAVE HOSTS' }
sub option_name       ($self, $name) { return $name =~ /_DOMAIN_IDS\z/ ? $name : "MASTER_$name" }
sub listing_privilege ($self)        { return 'REPLICATION MASTER ADMIN' }
sub can_persist       ($self)        { return 0 }

sub progress_sql ($self) {
    return
          'SELECT @@global.read_only AS read_only, @@global.'
        . $self->_seal
        . ' AS sealed,'
        . q{ CONCAT(@@global.gtid_binlog_state, ',', @@global.gtid_slave_pos) AS gtids, @@global.gtid_slave_pos AS applied};
}

sub option_value ($self, $name, $value) {
    return $self->SUPER::option_value($name, $value) if $name !~ /_DOMAIN_IDS\z/;
    return '(' . join(',', $value =~ /(\d+)/ga) . ')';
}

# What has to be off while the channel goes by file and position.
sub gtid_options ($self) { return (DO_DOMAIN_IDS => '', IGNORE_DOMAIN_IDS => '') }

sub obstacle_sql ($self) { return 'SELECT (' . $self->applier_wait_sql . ') AS state' }

# Without a plugin, the global read lock shows only to a statement that runs into it.
sub try_write_lock_sql ($self) {
    return 'SET STATEMENT lock_wait_timeout = 0 FOR SELECT 1 FROM mysql.gtid_slave_pos LIMIT 0 FOR UPDATE';
}

sub channel_details ($self, $column) {
    return (
        name          => $column->{Connection_name},
        by_gtid       => $column->{Using_Gtid} eq 'No' ? '' : lc $column->{Using_Gtid},
        gtid_received => $column->{Using_Gtid} eq 'No' ? '' : $column->{Gtid_IO_Pos},
        heartbeats    => 0 + $column->{Slave_received_heartbeats},
    );
}

sub threads_sql       ($self, $verb, $channel, $thread = '') { return ("$verb SLAVE ? $thread", $channel->{name}) }
sub forget_sql        ($self, $channel)                      { return ('RESET SLAVE ? ALL',     $channel->{name}) }
sub reset_channel_sql ($self, $channel)                      { return ('RESET SLAVE ?',         $channel->{name}) }

sub change_sql ($self, $channel, $by_gtid, @settings) {
    my ($clauses, @values) = $self->assignments(@settings);
    my $mode = !$by_gtid ? 'no' : $by_gtid eq 'current_pos' ? 'current_pos' : 'slave_pos';
    return ("CHANGE MASTER ? TO $clauses, MASTER_USE_GTID = $mode", $channel->{name}, @values);
}

# With both threads stopped, a replica that uses GTIDs discards its relay log when either starts. Leaving GTID
# mode at the applier's place is the one way to keep it.
sub keep_relay_log_sql ($self, $channel) {
    return
           if !$channel->{by_gtid}
        || $channel->{receiver} ne 'stopped'
        || $channel->{applier} ne 'stopped'
        || !$channel->{received};
    return (
        'CHANGE MASTER ? TO MASTER_USE_GTID = no, DO_DOMAIN_IDS = (), IGNORE_DOMAIN_IDS = (), RELAY_LOG_FILE = ?, RELAY_LOG_POS = '
            . (0 + $channel->{relay}{pos}),
        $channel->{name}, $channel->{relay}{file}
    );
}

# A former primary goes on from its own last writes, which gtid_slave_pos does not include.
sub adopt_gtids_sql ($self, $gtids) {
    return ('SET GLOBAL gtid_slave_pos = ?', gtids({ flavor => 'mariadb' }, $gtids)->latest->text);
}

# read_only lets privileged accounts through. tx_read_only stops those too, in every new session that does not
# lift it on purpose. It stops the applier as well, so it has to go before the server replicates.
sub close_sql ($self) {
    return 'SET GLOBAL ' . $self->_seal . ' = 1, GLOBAL read_only = ' . $self->_strongest_read_only;
}
sub unseal_sql          ($self) { return 'SET GLOBAL ' . $self->_seal . ' = 0' }
sub seal_stops_applier  ($self) { return 1 }
sub open_sql            ($self) { return 'SET GLOBAL ' . $self->_seal . ' = 0, GLOBAL read_only = 0' }
sub needs_lock_to_block ($self) { return 1 }

sub replication_threads_sql ($self, $channel) {
    return
        q{SELECT id, state, CASE command WHEN 'Slave_IO' THEN 'receiver' WHEN 'Slave_SQL' THEN 'applier' ELSE 'worker' END AS kind}
        . q{ FROM information_schema.processlist WHERE command IN ('Slave_IO', 'Slave_SQL', 'Slave_worker')};
}

sub write_locks_sql ($self) {
    return ($self->SUPER::write_locks_sql,
              q{SELECT thread_id AS id, CONCAT(table_schema, '.', table_name) AS name}
            . q{ FROM information_schema.metadata_lock_info WHERE lock_mode = 'MDL_SHARED_NO_READ_WRITE'});
}

sub try_table_sql ($self, @names) {
    return
          'SET STATEMENT lock_wait_timeout = 0 FOR SELECT 1 FROM '
        . join('.', map { $self->quote_name($_) } @names)
        . ' LIMIT 0';
}

sub privileged_accounts_sql ($self) {
    return
        q{SELECT DISTINCT grantee AS account FROM information_schema.user_privileges WHERE privilege_type = '}
        . ($self->release >= 100_502 ? 'READ_ONLY ADMIN' : 'SUPER') . q{'};
}

# A harmless statement, logged under the errant server's id with a later number, covers all that it wrote there.
sub cover_gtids_sql ($self, $errant, $own) {
    my $floors = $errant->beyond($own)->text;
    return map {
        my ($domain, $server_id, $sequence) = split /-/;
        my $later = index(",$floors,", ",$_,") < 0 ? '' : ', gtid_seq_no = ' . ($sequence + 1_000_000);
        ("SET SESSION gtid_domain_id = $domain, server_id = $server_id$later", 'FLUSH QUERY CACHE');
    } split /,/, $errant->text;
}

sub restore_session_sql ($self) { return 'SET SESSION gtid_domain_id = DEFAULT, server_id = DEFAULT' }
sub reset_binlog_sql    ($self) { return 'RESET MASTER' }
sub foreign_keys_table  ($self) { return 'information_schema.innodb_sys_foreign' }

sub set_gtids_sql ($self, $gtids) {
    return (['SET GLOBAL gtid_binlog_state = ?', gtids({ flavor => 'mariadb' }, $gtids)->in_order],
        [$self->adopt_gtids_sql($gtids)]);
}

sub password_file ($self, $datadir, $channel) {
    return "$datadir/master" . (length $channel->{name} ? '-' . lc $channel->{name} : '') . '.info';
}

sub has_read_only_levels ($self) { return $self->release >= 120_001 }
sub _strongest_read_only ($self) { return $self->has_read_only_levels ? 'NO_LOCK_NO_ADMIN' : 1 }

sub _seal ($self) { return $self->release >= 110_100 ? 'transaction_read_only' : 'tx_read_only' }

1;
