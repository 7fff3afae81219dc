package Regent::Config::Typed;

use v5.26;
use warnings;
use experimental 'signatures';

# Addresses and settings as they are typed on a command line.

use Exporter 'import';
use Regent::Config::Parameters qw(parameter read_value);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(parse_address parse_settings);

# Gives the host, and the port if there is one.
sub parse_address ($text) {
    my ($name, $number) = $text =~ /\A(\[.*\]|[^:]*):([^:]*)\z/s ? ($1, $2) : $text;
    my ($host) = read_value(hostname => $name);
    my ($port) = defined $number ? read_value(port => $number) : undef;
    fail(usage => "'$text' is no address. Write HOST, HOST:PORT or [IPV6]:PORT")
        if !$host || defined $number && !$port || $text =~ /[\s#]/;
    return ($host, $port);
}

# Gives pairs. A password on a command line would be seen by other users.
sub parse_settings ($settings) {
    return map {
        my ($name, $value) = /\A\s*(\w+)\s*=\s*(.*?)\s*\z/a or fail(usage => '--set takes NAME=VALUE, on one line');
        fail(usage => "--set does not take $name. Put it in a file, and set ${name}_file")
            if (parameter($name) // { type => '' })->{type} eq 'secret';
        ($name, $value);
    } ($settings // [])->@*;
}

1;
