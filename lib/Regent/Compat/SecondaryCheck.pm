package Regent::Compat::SecondaryCheck;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_secondary_check: asks other hosts, in order, whether they reach the primary.

use parent 'Regent::Compat::Command';

use Regent::Config::Parameters 'defaults';
use Regent::Node;
use Regent::Util::Error 'fail';

sub flags ($self) {
    return
        qw(secondary_host|s=s@ user=s port=i options=s timeout=i master_host=s master_ip=s master_port=i master_user=s master_password:s ping_type=s);
}

sub run ($self, @) {
    local $0 = 'masterha_secondary_check';    # hides --master_password from ps
    my $primary = $self->option('master_host') // fail(usage => '--master_host is required');
    my $seconds = $self->option(timeout => 5);
    for my $host (($self->option('secondary_host') // fail(usage => 'name at least one host with -s'))->@*) {
        my $node = Regent::Node->new(
            config => {
                defaults()->%*,
                id                     => $host,
                hostname               => $host,
                ssh_user               => $self->option(user => 'root'),
                ssh_port               => $self->option('port'),
                ssh_options            => $self->option('options'),
                ssh_connection_timeout => $seconds,
            }
        );
        my $probe = sub (@) {
            $node->call(probe => host => $primary, port => $self->option(master_port => 3306), seconds => $seconds);
        };
        my $answer = $node->start->then($probe)->else_done({ answer => 'untested' })->get->{answer};
        $node->stop;
        return say("Monitoring server $host is NOT reachable!") && 2 if $answer eq 'untested';
        return say("Master is reachable from $host!")           && 3 if $answer eq 'alive';
        say "Monitoring server $host is reachable, Master is not reachable from $host. OK.";
    }
    return 0;
}

1;
