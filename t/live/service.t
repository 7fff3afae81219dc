#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What happens to the monitor's process: it is suspended, its clock steps, it gets signals, its log blocks.

use lib 't/lib';
use Fcntl qw(O_NONBLOCK O_RDWR);
use Path::Tiny 'path';
use POSIX 'mkfifo';
use Test::More;
use Regent::Test;
use Regent::Test::Util 'checkout';

sub await_green ($box) {
    return wait_until 'status is green', sub { !$box->regent('status')->exit_code };
}

# Until its exec, the process has the test's own handlers.
sub await_handlers ($command) {
    my $process = path('/proc', $command->pid);
    wait_until 'the command runs', sub { $process->child('cmdline')->slurp =~ m{bin/regent} };
    return wait_until 'it catches INT', sub { hex(($process->child('status')->slurp =~ /^SigCgt:.*(\w)$/m)[0]) & 2 };
}

sub lock_holder ($database) { return $database->value(q{SELECT IS_USED_LOCK('regent')}) }

subtest 'a monitor that was suspended until the servers hung up goes on' => sub {
    my $box     = sandbox(settings => { lock_timeout => 3 });
    my $monitor = $box->monitor;
    $monitor->signal('STOP');
    wait_until "$_ has hung up", sub { !lock_holder($_) }
        for $box->databases;
    $monitor->signal('CONT');
    await_green($box);
    ($box->databases)[0]->crash;
    ok $box->await_operation('failover')->{opened}, 'and fails over';
};

subtest 'the wall clock steps' => sub {
    my $box  = sandbox();
    my $step = $box->directory->child('step');
    my %env  = (PERL5OPT => '-I' . checkout() . '/t/lib -MRegent::Test::SteppedClock', REGENT_CLOCK_STEP => $step);
    $box->write_config(
        $box->hook(master_ip_online_change_script => "echo 86400 > $step.new; mv $step.new $step; sleep 0.3"));
    my $monitor = $box->monitor(env => \%env);
    my $switch  = $box->regent('switch', '--yes', '--json')->json;
    is $switch->{outcome}, 'done', 'a day forward, under a hook: no deadline passes';

    $step->spew(-86_400);
    await_green($box);
    $box->database($switch->{winner})->crash;
    ok $box->await_operation('failover')->{opened}, 'two days back: it fails over';
    is_deeply [map { $_->{kind} } $box->history], [qw(switch failover)], 'and the history is in order';
};

subtest 'a HUP that changes nothing does nothing' => sub {
    my $box     = sandbox();
    my $loads   = $box->directory->child('loads');
    my $primary = ($box->databases)[0];
    $box->write_config(init_conf_load_script => "echo >> $loads; sleep 100 & true");
    my $monitor = $box->monitor;
    my $holder  = lock_holder($primary);
    $box->config->spew_raw("# every line moves down\n", $box->config->slurp_raw);
    for my $count (2 .. 4) {
        $monitor->signal('HUP');
        wait_until 'the config is read', sub { -s $loads == $count };
    }
    is lock_holder($primary), $holder, 'the lock is kept';
    unlike $monitor->stderr, qr/reloading/, 'and nothing is said';

    $box->write_config(init_conf_load_script => "echo >> $loads; trap '' TERM; sleep 100");
    $monitor->signal('HUP');
    wait_until 'the script runs', sub { -s $loads == 5 };
    $primary->crash;
    ok $box->await_operation('failover')->{opened}, 'a failover does not wait for a script that hangs';
    unlike $monitor->stderr, qr/did not end/, 'which is still running';
    is $monitor->stop->exit_code, 0, 'nor does a stop';
};

subtest 'a stream of real changes does not prevent a failover' => sub {
    my $box     = sandbox();
    my $monitor = $box->monitor;
    my $primary = ($box->databases)[0];
    kill STOP => $primary->pid;
    my $timeout = 100;
    wait_until 'the primary is replaced', sub {
        $box->write_config(hook_timeout => ++$timeout);
        $monitor->signal('HUP');
        $box->regent('history')->stdout =~ /failover/;
    };
    ok $box->await_operation('failover')->{opened}, 'it fails over';
    $monitor->await_output(qr/takes writes.*reloading.*watching/s);
};

subtest 'Ctrl-C' => sub {
    my $box = sandbox();
    my ($primary, $candidate) = $box->databases;
    my $gate = $box->directory->child('gate');
    my $wait = "while [ ! -e $gate ]; do sleep 0.02; done";
    $box->write_config($box->hook(master_ip_online_change_script => qq{[ "\$1" = --command=stop ] || { $wait; }}));
    my $monitor = $box->monitor;

    # A failover first examines the primary, which takes a while when that is frozen.
    $box->regent('pause');
    kill STOP => $primary->pid;
    my $failover = $box->start_regent('failover', '--yes');
    await_handlers($failover);
    is $failover->signal('INT')->exit_code, 1, 'before the operation has started';
    like $failover->output, qr/nothing was changed/, 'it is withdrawn';
    kill CONT => $primary->pid;
    $box->regent('resume');
    await_green($box);

    my $switch = $box->start_regent('switch', '--yes', '--to', $candidate);
    wait_until 'the address is being published', sub {
        grep { $_->[1] eq '--command=start' } $box->hook_calls;
    };
    $switch->signal('INT')->await_output(qr/too late to cancel/);
    $gate->touch;
    is $switch->exit_code, 0, 'past the point of no return it says so, and finishes';
    is_deeply [map { $_->{kind} } $box->history], ['switch'], 'the withdrawn failover never ran';
};

subtest q{Ctrl-C leaves another command's operation alone} => sub {
    my $box  = sandbox(settings => { lock_timeout => 60 });
    my $gate = $box->directory->child('gate');
    $box->write_config($box->hook(master_ip_online_change_script => "while [ ! -e $gate ]; do sleep 0.02; done"));
    my $monitor = $box->monitor;
    my $switch  = $box->start_regent('switch', '--yes');
    wait_until 'the switch is in its hook', sub { $box->hook_calls };

    # The request and its cancellation arrive together.
    $monitor->signal('STOP');
    my $other = $box->start_regent('failover', '--yes');
    await_handlers($other);
    is $other->signal('INT')->exit_code, 20, 'the command does not wait for a monitor that hangs';
    $monitor->signal('CONT');
    $box->regent('status');
    $gate->touch;
    is $switch->exit_code, 0, 'and the switch is done';
};

subtest 'a log that nobody reads' => sub {
    my $box  = sandbox();
    my $fifo = $box->directory->child('log');
    mkfifo $fifo, oct 600;
    sysopen my $log, $fifo, O_RDWR | O_NONBLOCK or die "$fifo: $!";
    1 while syswrite $log, "\n";
    $box->write_config(manager_log => $fifo);
    my $monitor = $box->start_regent('monitor');
    wait_until 'status tells of it', sub { $box->regent('status')->stdout =~ /Warning: .*log takes no lines/ };
    $box->await_memory;
    ($box->databases)[0]->crash;
    ok $box->await_operation('failover')->{opened}, 'holds up no failover';
    my $text = '';
    ok wait_until('the lines arrive',
        sub { sysread $log, $text, 65_536, length $text; $text =~ /watching.*was replaced/s }),
        'and gets its lines later';
};

done_testing;
