package Regent::Test::Settings;

use v5.26;
use warnings;
use experimental 'signatures';

# The settings of the table in docs/servers.md, to be drawn at random.
#
# An entry has `on`, a pattern for "SOFTWARE gtid" or "SOFTWARE position", and one of:
#   option    for the option file of every server, or with `some`, of any of them
#   global    a variable that is set on some of the running servers
#   channel   a clause for CHANGE MASTER on some of the replicas
#   spoil     a sub that makes one replica, or each, unfit; `status` may then be red

use Exporter 'import';
use List::Util qw(first shuffle);

our @EXPORT_OK = qw(draw_settings);

use constant SPOILED_SHARE => 0.35;

my $MARIADB = qr/mariadb/;
my $MYSQL   = qr/\A\d/;
my $MODERN  = qr/\A[89]/;

my %SETTING = (
    'statement format'       => { option => [binlog_format => 'STATEMENT'] },
    'minimal row images'     => { option => [binlog_row_image => 'MINIMAL'], some => 1 },
    'full row metadata'      => { option => [binlog_row_metadata => 'FULL'], some => 1, on => qr/mariadb|\A[89]/ },
    'no checksums'           => { option => [binlog_checksum => 'NONE'], some => 1 },
    'verified checksums'     => { option => [master_verify_checksum => 1], some => 1, on => qr/mariadb|5\.7/ },
    'small binlogs'          => { option => [max_binlog_size => 4096], some => 1 },
    'small relay logs'       => { option => [max_relay_log_size => 4096], some => 1 },
    'purged relay logs'      => { option => [relay_log_purge => 1], some => 1 },
    'a relay log limit'      => { option => [relay_log_purge => 1, relay_log_space_limit => 8192], some => 1 },
    'no instruments'         => { option => [performance_schema => 0], some => 1, on => $MYSQL },
    'any commit order'       => { option => [replica_preserve_commit_order => 0], some => 1, on => $MODERN },
    'relay log recovery'     => { option => [relay_log_recovery => 1], some => 1 },
    'no logged updates'      => { option => [log_slave_updates => 0], some => 1, on => qr/mariadb|5\.7/ },
    'relaxed durability'     => { option => [sync_binlog => 0, innodb_flush_log_at_trx_commit => 2], some => 1 },
    'compressed protocol'    => { option => [slave_compressed_protocol => 1], some => 1, on => qr/mariadb|5\.7/ },
    'compressed replica'     => { option => [replica_compressed_protocol => 1], some => 1, on => $MODERN },
    'compressed events'      => { option => [log_bin_compress => 1, log_bin_compress_min_len => 10], on => $MARIADB },
    'compressed payloads'    => { option => [binlog_transaction_compression => 1],          some => 1, on => $MODERN },
    'logged queries'         => { option => [binlog_rows_query_log_events   => 1],          some => 1, on => $MYSQL },
    'no annotations'         => { option => [replicate_annotate_row_events  => 0],          some => 1, on => $MARIADB },
    'loose GTIDs'            => { option => [gtid_strict_mode               => 0],          some => 1, on => $MARIADB },
    'another domain'         => { option => [gtid_domain_id                 => 5],          some => 1, on => $MARIADB },
    'ignored duplicates'     => { option => [gtid_ignore_duplicates         => 1],          some => 1, on => $MARIADB },
    'a thread pool'          => { option => [thread_handling         => 'pool-of-threads'], some => 1, on => $MARIADB },
    'a reading speed limit'  => { option => [read_binlog_speed_limit => 512],               some => 1, on => $MARIADB },
    'the event scheduler'    => { option => [event_scheduler => 'ON'], some => 1 },
    'odd names of logs'      => { option => [log_bin => 'db-2_bin.log', relay_log => 'db-2_relay.log'], some => 1 },
    'case-blind names'       => { option => [lower_case_table_names => 1], on => qr/mariadb|5\.7/ },
    'an odd SQL mode'        => { global => q{sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'} },
    'no autocommit'          => { global => 'autocommit = 0' },
    'serializable'           => { global => q{tx_isolation = 'SERIALIZABLE'}, on => qr/mariadb|5\.7/ },
    'a row limit'            => { global => 'sql_select_limit = 1' },
    'safe updates'           => { global => 'sql_safe_updates = 1, GLOBAL max_join_size = 1000' },
    'a statement time limit' => { global => 'max_statement_time = 0.001', on => $MARIADB },
    'a select time limit'    => { global => 'max_execution_time = 1',     on => $MYSQL },
    'a short idle limit'     => { global => 'wait_timeout = 2' },
    'a short lock wait'      => { global => 'lock_wait_timeout = 1' },
    'a short net timeout'    => { global => 'slave_net_timeout = 4', on => qr/mariadb|5\.7/ },
    'offline mode'           => { global => 'offline_mode = 1', on => $MODERN, replicas_only => 1 },
    'a slow reconnect'       => { channel => 'MASTER_CONNECT_RETRY = 60' },
    'no heartbeat'           => { channel => 'MASTER_HEARTBEAT_PERIOD = 0' },
    'few retries'            => { channel => 'MASTER_RETRY_COUNT = 1',                  on => $MYSQL },
    'a bound address'        => { channel => q{MASTER_BIND = '127.0.0.1'},              on => $MYSQL },
    'TLS'                    => { channel => 'MASTER_SSL = 1',                          on => $MODERN },
    'zlib'                   => { channel => q{MASTER_COMPRESSION_ALGORITHMS = 'zlib'}, on => $MODERN },
    'zstd'                   => { channel => q{MASTER_COMPRESSION_ALGORITHMS = 'zstd'}, on => $MODERN },
    'a checking account'     => { channel => q{PRIVILEGE_CHECKS_USER = 'boss'@'%'},     on => $MODERN },
    'a key check'            => { channel => 'REQUIRE_TABLE_PRIMARY_KEY_CHECK = ON',    on => $MODERN },
    'automatic failover'     => { channel => 'SOURCE_CONNECTION_AUTO_FAILOVER = 1',     on => qr/\A[89].* gtid/ },
    'an ignored domain'      => { channel => 'IGNORE_DOMAIN_IDS = (7)',                 on => qr/mariadb.* gtid/ },
    'an ignored stranger'    => { channel => 'IGNORE_SERVER_IDS = (99)',                on => qr/mariadb|position/ },
    'an ignored member'      => { channel => 'IGNORE_SERVER_IDS = (2, 3)',              on => qr/mariadb.* position/ },
    'current_pos'            => { channel => 'MASTER_USE_GTID = current_pos',           on => qr/mariadb.* gtid/ },
    'a locked account'   => { spoil => sub ($replica) { $replica->local_sql('ALTER USER repl ACCOUNT LOCK') } },
    'another password'   => { spoil => sub ($replica) { $replica->local_sql(q{ALTER USER repl IDENTIFIED BY 'x'}) } },
    'a missing grant'    => { spoil => sub ($replica) { $replica->local_sql('REVOKE RELOAD ON *.* FROM regent') } },
    'a writable replica' => { spoil => sub ($replica) { $replica->sql('SET GLOBAL read_only = 0') } },
    'a failed applier'   => { spoil => \&_break_applier },
    'no SSH'             => { spoil => sub ($replica) { $replica->host->stop_sshd } },
    'TLS is required'    => { spoil => sub ($replica) { $replica->sql('SET GLOBAL require_secure_transport = 1') } },
);

# Gives $count ordinary entries, and now and then one that spoils. Each has its `name`, and `servers`: the numbers of
# those that get it, of three.
sub draw_settings ($kind, $count) {
    my @names = shuffle grep { $kind =~ ($SETTING{$_}{on} // qr/./) } sort keys %SETTING;
    my @drawn = (grep { !$SETTING{$_}{spoil} } @names)[0 .. $count - 1];
    push @drawn, first { $SETTING{$_}{spoil} } @names if rand() < SPOILED_SHARE;
    return map { +{ $SETTING{$_}->%*, name => $_, servers => [_draw_servers($SETTING{$_})] } } @drawn;
}

# Its own row collides with the first that the test writes.
sub _break_applier ($replica) { return $replica->local_sql('INSERT INTO app.writes (id) VALUES (1)') }

sub _draw_servers ($setting) {
    return 1 .. 3 if $setting->{option} && !$setting->{some};
    my $spares_primary = grep { $setting->{$_} } qw(channel spoil replicas_only);
    my @numbers        = shuffle $spares_primary ? (2, 3) : (1, 2, 3);
    my @drawn          = sort @numbers[0 .. rand @numbers];
    return @drawn;
}

1;
