package Regent::Bench::Cases;

use v5.26;
use warnings;
use experimental 'signatures';

# The cases of bench/run. Each takes a tool and a server version, makes a fresh cluster, checks that nothing was
# lost, and returns seconds, and then pairs of any further figures.

use List::Util 'max';
use Path::Tiny 'path';

use Time::HiRes       qw(sleep time);
use Regent::Test::Lab ();
use Regent::Test::Mha;
use Regent::Test::Sandbox;
use Regent::Test::Util qw(descendants wait_until);

use constant { BACKLOG => 20_000, FAR => 0.04 };

sub cases () {
    my @regent = map { "regent $_" } qw(8.0 mariadb 8.4);
    return (
        crash               => [\&crash, 'mha 8.0', 'floor 8.0', @regent],
        crash_gtid          => [sub (@who) { crash(@who, gtid => 1) }, 'floor 8.0', @regent],
        crash_near          => [sub (@who) { crash(@who, gtid => 1, lab => lab(0)) }, @regent],
        crash_far           => [sub (@who) { crash(@who, gtid => 1, lab => lab(FAR)) }, @regent],
        crash_far_semisync  => [sub (@who) { crash(@who, gtid => 1, semisync => 1, lab => lab(FAR)) }, @regent],
        backup              => [\&beside_backup, @regent],
        tail                => [\&tail,      'mha 8.0', @regent],
        power               => [\&power_cut, 'mha 8.0', @regent],
        power_host          => [sub (@who) { power_cut(@who, settings => { host_timeout => 0.5 }) }, @regent],
        switch              => [\&switch, 'mha 8.0', 'floor 8.0', @regent],
        switch_gtid         => [sub (@who) { switch (@who, gtid => 1) }, 'floor 8.0', @regent],
        switch_far          => [sub (@who) { switch (@who, gtid => 1, lab => lab(FAR)) }, @regent],
        switch_far_semisync => [sub (@who) { switch (@who, gtid => 1, semisync => 1, lab => lab(FAR)) }, @regent],
        backlog             => [\&backlog, 'mha 8.0', 'floor 8.0', 'relaxed 8.0', @regent],
        replicas            => [\&many_replicas,    'replicas 2',        'replicas 20'],
        logs                => [\&large_logs,       'megabytes 10',      'megabytes 1000'],
        difference          => [\&large_difference, 'transactions 5000', 'transactions 50000'],
    );
}

sub lab ($distance) { return Regent::Test::Lab->new(distance => $distance) }

sub cluster ($tool, $software, %options) {
    %options =
        (workers => $software eq 'mariadb' ? 0 : 4, sections => { server2 => { candidate_master => 1 } }, %options);
    my $box = Regent::Test::Sandbox->new(
        $software eq '8.0' ? Regent::Test::Mha::sandbox_options(%options) : (software => $software, %options));
    return $tool eq 'mha'
        ? Regent::Test::Mha::prepare($box)
        : $box->write_config(ping_interval => undef, failure_timeout => undef, switch_timeout => undef);
}

sub watch ($box, $tool) {
    return $box->monitor if $tool eq 'regent';
    return $tool eq 'mha'
        && Regent::Test::Mha::command($box, 'masterha_manager', '--conf', $box->config, '--skip_ssh_check')
        ->await_output(qr/Ping\(SELECT\) succeeded/);
}

# From the fault, or without one from the last acknowledgement before, to the first on the new primary. The longest
# pause may also come before that, or after it, while the replicas are moved.
sub outage ($box, $action, $seconds = 60) {
    my ($primary, $winner) = $box->databases;
    my $writer = Regent::Test::Writer->start(
        $box->directory, [[$primary], [$winner]],
        pause   => 0.005,
        redial  => 0.1,
        timeout => 600
    );
    $writer->await_acks(50);
    sleep rand;    # so that the fault falls anywhere between two pings
    my $since   = time;
    my $struck  = $action->();
    my $is_over = sub { sleep 0.2; $writer->first_ack_on($winner) };
    my $first   = eval { wait_until 'the new primary takes writes', $is_over, $seconds } // die $@, $box->logs;
    $writer->await_acks(100, $winner);
    $writer->stop;
    die "acknowledged writes were lost\n" if $writer->missing_on($winner);
    print {*STDERR} $box->logs            if $ENV{VERBOSE};
    $struck //= (grep { $_->{server} eq $primary } $writer->acks)[-1]{acknowledged};
    return ($first->{acknowledged} - $struck, 'longest pause, s' => $writer->longest_gap($since - 0.1));
}

sub kill_now ($database) {
    my $time = time;
    kill KILL => $database->pid;
    return $time;
}

sub crash ($tool, $software, %options) {
    my $box = cluster($tool, $software, %options);
    my ($primary, @replicas) = $box->databases;
    my $manager = watch($box, $tool);
    my $pulse   = $primary->session;
    return outage(
        $box,
        sub {
            $pulse->do('DO SLEEP(60)', { async => 1 });
            my $struck = kill_now($primary);
            return $struck if $tool ne 'floor';
            eval { $pulse->mysql_async_result } and die "the server survived\n";
            $_->sql('STOP SLAVE IO_THREAD') for @replicas;
            $replicas[0]->sql('STOP SLAVE', 'RESET SLAVE ALL', 'SET GLOBAL read_only = 0');
            return $struck;
        }
    );
}

# The lock is on the preferred candidate, so that the other has to win.
sub beside_backup ($tool, $software) {
    my $box = cluster($tool, $software, sections => { server3 => { candidate_master => 1 } });
    my ($primary, undef, $locked) = $box->databases;
    my $manager = watch($box, $tool);
    my $backup  = $locked->session;
    return outage($box, sub { $backup->do('FLUSH TABLES WITH READ LOCK'); sleep 0.2; kill_now($primary) });
}

sub many_replicas ($, $count) { return crash(regent => 'mariadb', size => $count + 1) }

sub fill ($primary, $count) {
    return $primary->sql(
        'CREATE PROCEDURE app.fill() BEGIN DECLARE n INT DEFAULT 0; WHILE n < '
            . $count
            . " DO SET n = n + 1; INSERT INTO app.writes VALUES (-n, REPEAT('x', 20)); END WHILE; END",
        'SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2',
        'CALL app.fill()',
        'SET GLOBAL sync_binlog = 1, GLOBAL innodb_flush_log_at_trx_commit = 1'
    );
}

sub tail ($tool, $software) { return lose_tail(cluster($tool, $software), $tool) }

# The candidate stops receiving first, and the other replica a little later.
sub lose_tail ($box, $tool) {
    my ($primary, @replicas) = $box->databases;
    my $manager = watch($box, $tool);
    return outage($box, sub { $_->sql('STOP SLAVE IO_THREAD') and sleep 0.3 for @replicas; kill_now($primary) });
}

sub backlog ($tool, $software) {
    my $box = cluster($tool, $software);
    ($box->databases)[1]->sql('SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2',
        'SET GLOBAL innodb_log_writer_threads = 0')
        if $tool eq 'relaxed';
    return applier_alone($box, BACKLOG) if $tool eq 'floor' || $tool eq 'relaxed';
    my $manager = watch($box, $tool);
    return lose_backlog($box, BACKLOG);
}

# With the transactions already in its relay log, and its settings as they are.
sub applier_alone ($box, $count) {
    my ($primary, $winner, $other) = $box->databases;
    $other->sql('STOP SLAVE');
    $winner->sql('STOP SLAVE SQL_THREAD');
    fill($primary, $count);
    wait_until 'all is received', sub { $winner->has_reached($primary, 'received') };
    my $started = time;
    $winner->sql('START SLAVE SQL_THREAD');
    wait_until 'all is applied', sub { sleep 0.1; $winner->has_reached($primary) }, 600;
    return time - $started;
}

sub large_difference ($, $count) {
    my $box     = cluster(regent => 'mariadb');
    my $manager = watch($box, 'regent');
    my $seconds = lose_backlog($box, $count);
    my $peak    = sub ($pid) { (path("/proc/$pid/status")->slurp =~ /^VmHWM:\s+(\d+)/m)[0] / 1024 };
    my @helpers = grep { path("/proc/$_/cmdline")->slurp =~ /\Aregent-helper/ }
        map { descendants($_->host->sshd_pid) } $box->databases;
    return ($seconds, 'manager, MB' => $peak->($manager->pid), 'helper, MB' => max map { $peak->($_) } @helpers);
}

sub lose_backlog ($box, $count) {
    my ($primary, $winner, $other) = $box->databases;
    my ($seconds) = outage($box,
        sub { $_->sql('STOP SLAVE IO_THREAD') for $winner, $other; fill($primary, $count); kill_now($primary) }, 600);
    die "rows were lost\n" if $winner->value('SELECT COUNT(*) FROM app.writes WHERE id < 0') != $count;
    return $seconds;
}

sub large_logs ($, $megabytes) {
    my $box = cluster(regent => 'mariadb', options => { binlog_format => 'MIXED' });
    my ($primary, @replicas) = $box->databases;
    my $padding = 'x' x 1_000_000;
    $primary->sql("DELETE FROM app.writes WHERE id = 0 /* $padding */") for 1 .. $megabytes;
    $box->await_replicas($primary, @replicas);
    die "the binlog is smaller than it should be\n" if $primary->binlog_position->{pos} < $megabytes * length $padding;
    return lose_tail($box, 'regent');
}

sub power_cut ($tool, $software, %options) {
    my $box       = cluster($tool, $software, %options, semisync => 1, lab => my $lab = Regent::Test::Lab->new);
    my ($primary) = $box->databases;
    my $manager   = watch($box, $tool);
    return outage($box, sub { $lab->cut_power($primary); undef });
}

sub switch ($tool, $software, %options) {
    my $box = cluster($tool, $software, %options);
    my ($primary, $winner) = $box->databases;
    my %run = (
        regent => sub { $box->regent('switch', '--yes') },
        mha    => sub {
            Regent::Test::Mha::command($box, 'masterha_master_switch', '--conf', $box->config,
                qw(--master_state=alive --interactive=0 --orig_master_is_new_slave))->finish;
        },
        floor => sub {
            my $end = $primary->sql('SET GLOBAL read_only = 1')->binlog_position;
            1 until $winner->replication->{Read_Master_Log_Pos} >= $end->{pos};
            1
                until $winner->value('SELECT COUNT(*) FROM app.writes') ==
                $primary->value('SELECT COUNT(*) FROM app.writes');
            $winner->sql('STOP SLAVE', 'SET GLOBAL read_only = 0');
        },
    );
    return outage($box, sub { $run{$tool}->(); undef });
}

1;
