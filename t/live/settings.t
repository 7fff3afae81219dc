#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Settings that real clusters have: with each, a crash is failed over whole, and the setting stays.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util qw(end_process spawn);

sub channel_of ($replica) {
    my @rows = map { $replica->rows("SELECT * FROM performance_schema.replication_${_}_configuration") }
        qw(connection applier);
    my %channel = map { %$_ } @rows;
    delete @channel{qw(HOST PORT)};
    return \%channel;
}

sub change_channels ($clause, @replicas) {
    $_->sql('STOP SLAVE', "CHANGE MASTER TO $clause", 'START SLAVE') for @replicas;
    return;
}

# The last 20 rows are in the primary's binlog alone.
sub crash_with_tail ($box, $primary, @replicas) {
    insert_rows($primary, 5);
    $box->await_replicas($primary, @replicas);
    is $box->regent('check')->exit_code, 0, 'check finds no error';
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    insert_rows($primary, 20);
    $primary->crash;
    my $record = is_replaced($box, $primary, \@replicas, rows => 25);
    is $record->{verdict}{name}, 'lossless', 'the verdict is lossless';
    return $box->database($record->{winner});
}

my $EVERY_OPTION = join ', ', 'MASTER_HEARTBEAT_PERIOD = 7', 'MASTER_RETRY_COUNT = 500', 'MASTER_SSL = 1',
    q{MASTER_TLS_CIPHERSUITES = 'TLS_AES_256_GCM_SHA384'}, q{MASTER_COMPRESSION_ALGORITHMS = 'zstd'},
    'MASTER_ZSTD_COMPRESSION_LEVEL = 9',   'REQUIRE_ROW_FORMAT = 1', 'REQUIRE_TABLE_PRIMARY_KEY_CHECK = ON',
    q{PRIVILEGE_CHECKS_USER = 'boss'@'%'}, 'GTID_ONLY = 1',          'SOURCE_CONNECTION_AUTO_FAILOVER = 1';

scenario 'MySQL: the options of a channel outlast a switch and a rescue' => sub {
    my $box = cluster(software => '8.4', gtid => 1);
    my ($first, $second, $third) = $box->databases;
    change_channels($EVERY_OPTION, $second, $third);
    $box->await_replicas($first, $second, $third);
    my $wanted = channel_of($third);

    is $box->regent(qw(switch --yes --to server2))->exit_code, 0, 'the switch succeeds';
    is_deeply channel_of($_), $wanted, "$_ has every option" for $first, $third;

    $box->monitor;
    my $winner = crash_with_tail($box, $second, $first, $third);
    is_deeply channel_of(others($box, $second, $winner)), $wanted, 'so has the replica that was moved';
};

scenario 'MySQL: a compressed protocol, and a candidate in offline mode' => sub {
    my $box = cluster(software => '8.0', options => { replica_compressed_protocol => 1 });
    my ($primary, @replicas) = $box->databases;
    $_->sql('SET GLOBAL offline_mode = ON') for @replicas;
    $box->monitor;
    my $winner = crash_with_tail($box, $primary, @replicas);
    ok $winner->session('app', 'app')->do('INSERT INTO app.writes VALUES (1, NULL)'), 'an application can write';
};

scenario 'MariaDB: a compressed protocol, and a domain that is filtered out' => sub {
    my $box = cluster(gtid => 1, options => { slave_compressed_protocol => 1 });
    my ($primary, @replicas) = $box->databases;
    change_channels('IGNORE_DOMAIN_IDS = (7)', @replicas);
    $box->await_replicas($primary, @replicas);
    $box->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    insert_rows($primary, 5)->sql('SET gtid_domain_id = 7');
    insert_rows($primary, 3)->sql('SET gtid_domain_id = 0');
    insert_rows($primary, 5)->crash;
    my $record = is_replaced($box, $primary, \@replicas, rows => 10);
    my ($other) = grep { $_ ne $record->{winner} } @replicas;
    is $other->replication->{Replicate_Ignore_Domain_Ids}, 7, 'the filter stays';
};

for my $user ('repl', in_full('retired')) {
    scenario "the config has an old password for $user" => sub {
        my $box = cluster(gtid => 1, settings => { repl_user => $user, repl_password => 'last-years' });
        my ($first, $second, $third) = $box->databases;
        like codes_in($box->regent('check', '--json')->json->{findings}), qr/stale_repl_password/, 'check names it';
        is $box->regent(qw(switch --yes --to server2))->exit_code, 0, 'a switch succeeds';
        insert_rows($second, 5);
        is_intact($box, primaries => [$second], replicas => [$first, $third], rows => 5);
        $box->monitor;
        $second->crash;
        is_replaced($box, $second, [$first, $third], rows => 5);
    };
}

scenario 'a backup locks the primary, with ping_type=INSERT' => sub {
    my $box = cluster(gtid => 1, settings => { failure_timeout => 1, ping_type => 'INSERT' });
    my ($primary, @replicas) = $box->databases;
    $_->local_sql('GRANT ALL ON infra.* TO regent') for $box->databases;
    $box->monitor;
    wait_until 'the trial writes arrive', sub { $replicas[0]->value('SELECT val FROM infra.chk_masterha') };
    my $backup = $primary->session;
    $backup->do('FLUSH TABLES WITH READ LOCK');
    ok holds_for(5, sub { !$box->history && $backup->ping }), 'the backup is left alone';
    $backup->do('UNLOCK TABLES');
    await_rounds($primary);
    insert_rows($primary, 5);
    is_intact($box, primaries => [$primary], replicas => \@replicas, rows => 5);
};

my %LOCK = (
    'the global read lock' => ['FLUSH TABLES WITH READ LOCK'],
    'a table lock'         => ['LOCK TABLES app.writes READ'],
    'a backup stage'       => ['BACKUP STAGE START', 'BACKUP STAGE BLOCK_COMMIT'],
    'the instance lock'    => ['LOCK INSTANCE FOR BACKUP'],
    'row locks'            => ['BEGIN', 'SELECT * FROM app.writes LOCK IN SHARE MODE'],
);
for my $case (
    ['mariadb', 'the global read lock', 'row locks', in_full('a table lock', 'a backup stage')],
    ['8.4',     'the instance lock',    in_full('the global read lock')],
    )
{
    my ($software, @locks) = @$case;
    for my $lock (@locks) {
        scenario "$software: a session holds $lock on the preferred candidate" => sub {
            my ($box, undef, $primary, $locked, $free) =
                watched_cluster(software => $software, sections => { server2 => { candidate_master => 1 } });
            my $backup = $locked->session;
            $backup->do($_) for $LOCK{$lock}->@*;
            insert_rows($primary, 5)->crash;
            is await_writable($locked, $free), $free, 'the other wins while the lock is held';
            $backup->disconnect;
            is_replaced($box, $primary, [$locked, $free], rows => 10);
        };
    }
}

scenario 'a replica that logs statements could not follow one that logs rows' => sub {
    my $box = cluster(options => { binlog_format => 'STATEMENT' }, each => { server2 => { binlog_format => 'ROW' } });
    my ($primary, $rows, $statements) = $box->databases;
    $box->monitor;
    like codes_in($box->regent('check', '--json')->json->{findings}), qr/cannot_follow/, 'check names it';
    $primary->crash;
    insert_rows(await_writable($rows, $statements), 5);
    is_intact($box, primaries => [$statements], replicas => [$rows], rows => 5);
};

scenario 'a backup locks the only candidate' => sub {
    my ($box, $monitor, $primary, $replica) = watched_cluster(size => 2);
    my $backup = $replica->session;
    $backup->do('FLUSH TABLES WITH READ LOCK');
    like codes_in(status_of($box)->{blockers}), qr/cannot_apply/, 'status is red';
    insert_rows($primary, 5)->crash;
    $monitor->await_output(qr/the failover waits for \Q$replica\E: .*\b$backup->{mysql_thread_id} \(root/);
    pass 'an alert names the session';
    $backup->disconnect;
    is_replaced($box, $primary, [$replica], rows => 10);
};

for my $when ('watching', in_full('paused')) {
    scenario "a replica waits for ackers of its own while Regent is $when" => sub {
        my ($box, undef, $primary, $odd, $other) =
            watched_cluster(semisync => 1, sections => { server2 => { candidate_master => 1 } });
        $box->regent('pause') if $when eq 'paused';
        $odd->sql('SET GLOBAL rpl_semi_sync_master_enabled = 1');
        insert_rows($primary, 5);
        return is_intact($box, primaries => [$primary], replicas => [$odd, $other], rows => 10) if $when eq 'watching';
        like codes_in(status_of($box)->{blockers}), qr/replica_waits_for_acks/, 'status names it';
        $primary->crash;
        $box->regent('resume');
        is_replaced($box, $primary, [$odd, $other], rows => 10);
    };
}

for my $software ('mariadb', in_full('8.4')) {
    scenario "$software: the servers limit what a statement may take and give" => sub {
        my $box        = cluster(software => $software, gtid => 1, size => 2);
        my $time_limit = $software eq 'mariadb' ? 'max_statement_time = 0.001' : 'max_execution_time = 1';
        $_->sql("SET GLOBAL sql_select_limit = 1, GLOBAL max_join_size = 1, GLOBAL $time_limit") for $box->databases;
        $box->monitor;
        crash_with_tail($box, $box->databases);
    };
}

# It runs for 0.1 s, and then stands still for 1.1 s.
sub slow_down ($database) {
    my $stutter = 'while (kill STOP => $ARGV[0]) { sleep 1.1; kill CONT => $ARGV[0]; sleep 0.1 }';
    return spawn([$^X, '-MTime::HiRes=sleep', -e => $stutter, $database->pid]);
}

scenario 'a replica takes over a second to answer' => sub {
    my $box = cluster(gtid => 1, size => 2);
    my ($primary, $replica) = $box->databases;
    $box->await_replicas(insert_rows($primary, 5), $replica);
    my $stutter = slow_down($replica);
    my $manager = $box->command('masterha_manager', '--conf', $box->config);
    wait_until 'the manager watches or ends', sub { !$manager->is_running || $manager->output =~ /Ping.* succeeded/ };
    ok $manager->is_running, q{MHA's manager starts};
    await_rounds($primary);
    $primary->crash;
    is $manager->finish->exit_code, 0, 'and fails over to it';
    end_process($stutter);
    $replica->thaw;
    is_intact($box, primaries => [$replica], replicas => [], rows => 5);
};

done_testing;
