#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;

sub without_ssh_options (@calls) {
    return [map { [grep { !/\A--(?:ssh_)?options=/ } @$_] } @calls];
}

my $user = getpwuid $>;

subtest q{a failover calls MHA's hooks with MHA's arguments, and keeps the secrets} => sub {
    my $box = sandbox();
    my ($primary, $winner, $other) = $box->databases;
    $box->write_config(
        $box->hook('master_ip_failover_script', 'printf "%s\n" "$@"'),
        $box->hook('shutdown_script',           '[ "$1" = --command=status ] || exit 10'),
        $box->hook('report_script'), $box->hook('secondary_check_script'),
        log_level       => 'debug',
        master_pid_file => '/run/db.pid',
        repl_password   => $box->repl_password,
    );
    my $monitor = $box->monitor;
    wait_until 'the status hooks have run', sub { $box->hook_calls == 2 };
    $primary->crash;
    my $record = $box->await_operation('failover');
    $monitor->stop;

    my @orig = ('--orig_master_host=127.0.0.1', '--orig_master_ip=127.0.0.1', '--orig_master_port=' . $primary->port);
    my @new  = ('--new_master_host=127.0.0.1',  '--new_master_ip=127.0.0.1',  '--new_master_port=' . $winner->port);
    my ($ssh_port, @calls) = ($primary->host->ssh_port, $box->hook_calls);
    my $report = pop @calls;
    is_deeply without_ssh_options(@calls),
        [
        [qw(master_ip_failover_script --command=status), "--ssh_user=$user", @orig, "--orig_master_ssh_port=$ssh_port"],
        [
            qw(shutdown_script --command=status), "--ssh_user=$user",
            qw(--host=127.0.0.1 --ip=127.0.0.1),  "--ssh_port=$ssh_port"
        ],
        [
            'secondary_check_script',              "--user=$user",
            (map { s/orig_//r } @orig),            '--master_user=regent',
            '--master_password=' . $box->password, '--ping_type=SELECT'
        ],
        [
            'master_ip_failover_script', @orig,
            '--command=stopssh',         "--ssh_user=$user",
            "--orig_master_ssh_port=$ssh_port"
        ],
        [
            qw(shutdown_script --command=stopssh), "--ssh_user=$user",
            qw(--host=127.0.0.1 --ip=127.0.0.1),   '--port=' . $primary->port,
            '--pid_file=/run/db.pid',              "--ssh_port=$ssh_port"
        ],
        [
            qw(master_ip_failover_script --command=start),      "--ssh_user=$user",
            @orig,                                              @new,
            '--new_master_user=regent',                         "--orig_master_ssh_port=$ssh_port",
            '--new_master_ssh_port=' . $winner->host->ssh_port, '--new_master_password=' . $box->password
        ],
        ],
        'arguments and order';
    is_deeply [map { s/=.*//sr } @$report],
        [qw(report_script --orig_master_host --new_master_host --new_slave_hosts --conf --subject --body)],
        'the report';
    like $report->[-1], qr/Verdict: +lossless/, 'has the verdict';

    my $kept = join '', $monitor->output, map { $_->slurp_raw } $box->state_dir->children(qr/json\z/);
    like $kept, qr/--new_master_password=xxx/, q{the hook's output is logged};

    # JSON would escape the rest of each password, so only their beginnings can be looked for.
    is index($kept, $_), -1, 'no password is logged or stored'
        for map { substr $_, 0, 5 } $box->password, $box->repl_password;
    is_intact($box, primaries => [$winner], replicas => [$other]);
};

subtest 'a hook that hangs ends the failover, with nobody promoted' => sub {
    my $box = sandbox();
    my ($primary, @replicas) = $box->databases;
    $box->write_config($box->hook('master_ip_failover_script', 'exec sleep 600'), hook_timeout => 0.5);
    $primary->crash;
    my $failover = $box->regent('failover', '--yes');
    is $failover->exit_code, 1, 'undone';
    like $failover->stdout, qr/master_ip_failover_script did not end within 0.5 s/, 'and says why';
    is $_->replication->{Slave_IO_Running}, 'Connecting', 'the receiver runs again' for @replicas;
    ok !$_->is_writable, 'no replica was opened' for @replicas;
};

subtest 'secondary_check_script is a veto, and the status hook never names a dead primary' => sub {
    my $box = sandbox();
    my ($primary, $winner, $other) = $box->databases;
    my $veto = $box->directory->child('veto')->touch;
    $box->write_config(
        $box->hook('secondary_check_script', "[ ! -e '$veto' ] || exit 3"),
        $box->hook('master_ip_failover_script'),
        $box->hook('alert_script')
    );
    $primary->crash;
    my $monitor = $box->start_regent('monitor')->await_output(qr/secondary_check_script objects/);
    ok !$winner->is_writable, 'no failover';
    ok wait_until(
        'the alert is sent',
        sub {
            grep { "@$_" =~ /\Aalert_script --cluster=app --event=refusal .*objects/ } $box->hook_calls;
        }
        ),
        'an alert';
    $veto->remove;
    $box->await_operation('failover');
    is scalar(grep { "@$_" =~ /--command=status.*--orig_master_port=${\ $primary->port}/ } $box->hook_calls), 0,
        'no status call for the dead primary';
    is_intact($box, primaries => [$winner], replicas => [$other]);
};

subtest q{a switch calls the online hook with MHA's arguments} => sub {
    my $box = sandbox();
    my ($old, $new, $other) = $box->databases;
    $box->write_config($box->hook('master_ip_online_change_script'));
    is $box->regent('switch', '--yes')->exit_code, 0, 'switched, with the password read from a replica';
    my @arguments = (
        '--orig_master_host=127.0.0.1',
        '--orig_master_ip=127.0.0.1',
        '--orig_master_port=' . $old->port,
        '--orig_master_user=regent',
        '--new_master_host=127.0.0.1',
        '--new_master_ip=127.0.0.1',
        '--new_master_port=' . $new->port,
        '--new_master_user=regent',
        "--orig_master_ssh_user=$user",
        "--new_master_ssh_user=$user",
        '--orig_master_ssh_port=' . $old->host->ssh_port,
        '--new_master_ssh_port=' . $new->host->ssh_port,
        '--orig_master_is_new_slave',
        map { "--${_}_master_password=" . $box->password } qw(orig new),
    );
    is_deeply without_ssh_options($box->hook_calls),
        [map { ['master_ip_online_change_script', "--command=$_", @arguments] } qw(stop start)], 'stop, then start';
    is_intact($box, primaries => [$new], replicas => [$old, $other]);
};

done_testing;
