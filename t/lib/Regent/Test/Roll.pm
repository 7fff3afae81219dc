package Regent::Test::Roll;

use v5.26;
use warnings;
use experimental 'signatures';

# Plays the service manager of a sandbox's hosts: a restart command stops the server, and the test starts it again.

use Exporter 'import';
use Regent::Test::Util 'wait_until';

our @EXPORT_OK = qw(make_restartable supervise);

sub make_restartable ($box) {
    for my $database ($box->databases) {
        my $directory = $database->directory;
        $box->sections->{ $database->name } = {
            ($box->sections->{ $database->name } // {})->%*,
            stop_command  => "kill \$(cat $directory/pid); while [ -e $directory/pid ]; do sleep 0.05; done",
            start_command => "touch $directory/wanted",
        };
    }
    return $box->write_config;
}

# Until the command ends. $before_start gets each server while it is down. Returns those that were restarted.
sub supervise ($box, $command, $before_start = sub ($) { }) {
    my @restarted;
    my $has_ended = sub {
        for my $database (grep { unlink $_->directory->child('wanted') } $box->databases) {
            $before_start->($database->await_end);
            push @restarted, $database->start;
        }
        return !$command->is_running;
    };
    wait_until 'the command ends', $has_ended, 300;
    return @restarted;
}

1;
